package faults

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"twill/internal/lab/labtest"
)

// The daemon asks a chained plugin for its versions after it has written subnet.env, and before it
// notes how that file looks. This one does its harm just then, once.
const saboteur = `#!/bin/sh
file='%s'
if rm "$0.armed" 2>/dev/null; then %s; fi
echo '{"cniVersion":"1.0.0","supportedVersions":["1.0.0"]}'
`

func TestAFileThatCannotBeRepairedHoldsUpNoOther(t *testing.T) {
	s := once(t)
	p := s.A.Paths
	plugin, identity := filepath.Join(p.CNIBinDir, "saboteur"), filepath.Join(p.StateDir, "identity.json")
	s.A.Flags = append(s.A.Flags, "--cni-chain", `{"type":"saboteur"}`)
	labtest.Check(t, errors.Join(s.A.Stop(), os.WriteFile(plugin, fmt.Appendf(nil, saboteur, "", ":"), 0o755)))
	labtest.Start(t, s.A)
	labtest.Check(t, errors.Join(os.Remove(plugin), os.Remove(p.Conflist())))
	labtest.Problem(t, s.A, `the chained plugin "saboteur"`)
	labtest.Check(t, os.Remove(identity))
	labtest.Eventually(t, func() error {
		_, err := os.Stat(identity)
		return err
	})
}

func TestAFileThatIsHarmedDuringARepair(t *testing.T) {
	s := once(t)
	p := s.A.Paths
	plugin := filepath.Join(p.CNIBinDir, "saboteur")
	s.A.Flags = append(s.A.Flags, "--cni-chain", `{"type":"saboteur"}`)
	for _, harm := range []string{`rm "$file"`, `echo spoilt >"$file"`} {
		labtest.Check(t, errors.Join(s.A.Stop(), os.WriteFile(plugin, fmt.Appendf(nil, saboteur, p.SubnetFile, harm), 0o755)))
		labtest.Start(t, s.A)
		want := s.holdings()
		labtest.Check(t, errors.Join(os.WriteFile(plugin+".armed", nil, 0o600), os.Remove(p.Conflist())))
		labtest.AwaitHoldings(t, s.A, s.engine, want)
	}
}
