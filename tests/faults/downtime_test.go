package faults

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/internal/node/podrun"
	"twill/internal/node/pods"
	"twill/internal/node/state"
	"twill/svc"
)

func TestABridgeThatWentWhileNoDaemonRanKeepsItsMAC(t *testing.T) {
	s := once(t)
	const show = "ip -br link show cni0 | awk '{print $3}'"
	before := s.sh(s.A.Host, "%s", show)
	s.A.Kill()
	s.sh(s.A.Host, "ip link del cni0")
	labtest.Start(t, s.A)
	if after := s.sh(s.A.Host, "%s", show); after != before {
		t.Errorf("the pods remember their gateway as %s, and it is now %s", before, after)
	}
	s.works()
}

func TestAHostPortOutlivesARecordThatWasLostWhileNoDaemonRan(t *testing.T) {
	s := once(t)
	s.A.Kill()
	s.sh(s.A.Host, "truncate -s 10 $TWILL_STATE_DIR/pods/*.json")
	labtest.Start(t, s.A)
	labtest.Problem(t, s.A, filepath.Join(s.A.Paths.StateDir, "pods"))
	s.sh(s.A.Host, "nft flush ruleset")
	labtest.AwaitServers(t, s.Router, lab.At(svc.TCP, s.A.Addrs[0], hostPort), "a2")
}

func TestOldAndDamagedFilesPruneNothing(t *testing.T) {
	s := once(t)
	s.works()
	s.A.Kill()
	s.StopEtcd()
	folder, err := state.Open(s.A.Paths)
	labtest.Check(t, err)
	folder.Update(func(saved *state.Saved) { saved.Peers = nil })
	folder.Close()
	labtest.Check(t, errors.Join(os.WriteFile(s.A.Paths.SavedServices(), []byte("{"), 0o600), s.A.Start()))
	labtest.Ready(t, s.A)
	labtest.Problem(t, s.A, "the saved services cannot be read")
	labtest.AwaitServers(t, s.a1, web(svc.TCP, s.far), "b1")

	labtest.Check(t, s.StartEtcd(labtest.Context(t)))
	s.awaitWell(s.A)
}

func TestAHostPortIsRefusedWhileTheRepairThatItNeedsIsPaused(t *testing.T) {
	s := once(t)
	labtest.Twill(t, s.A, "pause", "--for", "30m")
	s.sh(s.A.Host, "nft flush ruleset")
	spec := podrun.Spec{Name: "late", HostPorts: []pods.HostPort{{Port: hostPort + 1, PodPort: labtest.EchoPort}}}
	_, err := s.A.AddPod(labtest.Context(t), spec)
	labtest.Refused(t, err, "twill pause --for 0")
}
