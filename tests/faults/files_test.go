package faults

import (
	"os"
	"path/filepath"
	"testing"

	"twill/internal/lab/labtest"
)

func TestAFileThatCannotBeRepairedHoldsUpNoOther(t *testing.T) {
	s := once(t)
	p := s.A.Paths
	// No file can take the place of a folder that is not empty.
	s.sh(s.A.Host, "until rm -f %[1]s && mkdir -p %[1]s/occupied; do :; done", p.SubnetFile)
	labtest.Problem(t, s.A, p.SubnetFile)
	for _, path := range []string{filepath.Join(p.StateDir, "identity.json"), p.Conflist()} {
		labtest.Check(t, os.Remove(path))
		labtest.Eventually(t, func() error {
			_, err := os.Stat(path)
			return err
		})
	}
}
