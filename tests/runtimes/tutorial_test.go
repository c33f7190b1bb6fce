package runtimes

import (
	"cmp"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/internal/lab/tutorial"
)

func TestTutorial(t *testing.T) {
	need(t, "TWILL_TEST_PACKAGES")
	t.Parallel()
	b := labtest.Empty(t, lab.Options{})
	b.StopEtcd()
	machines := map[string]machine{}
	for range 3 {
		m := boot(t, b)
		m.install("new")
		machines[m.Name] = m
	}
	// The shell is root's already, and the limit on tracked connections is the real machine's.
	const setup = `exec 2>&1; set +e; sudo() { "$@"; }; export TWILL_CONNTRACK_MAX_PER_CORE=0; `
	var token string
	tutorial.Follow(t, "../../docs/tutorials/machines.md", func(s tutorial.Step) (output string) {
		// Some commands are meant to fail, so only the output counts.
		if line := setup + strings.ReplaceAll(s.Command, "TOKEN", token); s.Host == "laptop" {
			output, _ = b.Router.Run(exec.Command("env", "-i", "sh", "-c", line+"true"))
		} else {
			output, _ = machines[s.Host].try("%s", line)
		}
		token = cmp.Or(token, regexp.MustCompile(`twill1-\S+`).FindString(output))
		return output
	})
}
