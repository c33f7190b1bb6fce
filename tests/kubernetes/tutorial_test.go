package kubernetes

import (
	"strings"
	"testing"

	"twill/internal/lab/tutorial"
)

func TestTutorial(t *testing.T) {
	c := newCluster(t)
	// Each command has a shell of its own, which needs the functions that earlier ones defined.
	setup := "exec 2>&1; set +e; export no_proxy='*'; cd ../..\n"
	tutorial.Follow(t, "../../docs/tutorials/kubernetes.md", func(s tutorial.Step) string {
		if strings.Contains(s.Command, "() {") {
			setup += s.Command
		}
		return c.sh(0, setup+strings.ReplaceAll(s.Command, "busybox:1.37", "localhost/busybox:lab")+"true")
	})
}
