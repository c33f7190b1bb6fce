package isolation

import (
	"os"
	"strings"
	"testing"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/svc"
)

func TestDoctorSaysWhenPodsAreOpen(t *testing.T) {
	parallel(t)
	labtest.Costly(t)
	w := newTrio(t, labtest.On("nftables", lab.IPv4))
	n := w.Nodes[0]
	w.apply(t, admitB)
	await(t, w.verdicts())
	doctor := func(want string) {
		t.Helper()
		out, _ := n.Twill("doctor", "-o", "json", "--timeout", "20s") // A finding is a failure.
		labtest.Contains(t, out, want)
	}
	labtest.Twill(t, n, "network", "set", "--pod-access", "cluster")
	labtest.Eventually(t, func() error {
		if !strings.Contains(labtest.Script(t, n.Host, n, "nft list tables"), "twill_access") {
			return os.ErrNotExist
		}
		_, err := os.Stat(n.Paths.SavedPolicies())
		return err
	})
	labtest.Contains(t, labtest.Twill(t, n, "doctor"), "Nothing is wrong")

	labtest.Script(t, n.Host, n, "twill pause --for 1m; nft delete table bridge twill_guard; nft delete table inet twill_access")
	doctor("can forge")
	doctor("The rules for pod access are missing")

	n.Kill()
	labtest.Script(t, n.Host, n, "nft delete table inet twill_policy")
	doctor("Every pod of this node is open")

	w.StopEtcd()
	labtest.Check(t, os.WriteFile(n.Paths.SavedPolicies(), []byte("junk"), 0o600))
	labtest.Start(t, n)
	labtest.Problem(t, n, "the saved network policy cannot be read")
	doctor("Every pod of this node is open")
}

// With an empty inventory in place of the lost one, a rule that denies some pods would match none.
func TestALostInventoryIsNotAnEmptyOne(t *testing.T) {
	parallel(t)
	labtest.Costly(t)
	w := newTrio(t, labtest.On("nftables", lab.IPv4))
	n := w.Nodes[0]
	w.apply(t, cnp("no-c", "Admin", 1, "ingress: [{action: Deny, from: [{pods: {namespaceSelector: {}, podSelector: "+podC+"}}]}]"))
	verdicts := append(reaching(w.admitted[1].Host, w.server, true), reaching(w.strangers[1].Host, w.server, false)...)
	await(t, verdicts)
	labtest.Eventually(t, func() error { _, err := os.Stat(n.Paths.SavedInventory()); return err })
	n.Kill()
	w.StopEtcd()
	labtest.Check(t, os.Remove(n.Paths.SavedInventory()))
	labtest.Start(t, n)
	_, err := n.AddPod(labtest.Context(t), spec("x/late"))
	labtest.Check(t, volley(verdicts))
	labtest.Refused(t, err, "have not been read yet")
	labtest.Problem(t, n, "inventory.json")
}

func TestTraceSaysThatDNSIsDenied(t *testing.T) {
	parallel(t)
	labtest.Costly(t)
	w := newTrio(t, labtest.On("nftables", lab.IPv4))
	n, client := w.Nodes[0], w.admitted[0]
	service := w.expose(t, "x/a", tcpAndUDP, 80)
	w.Settle(t)
	toPods := "{to: [{podSelector: {}}]}"
	egress := func(rules string) string {
		return np("out", "podSelector: "+podB+", policyTypes: [Egress], egress: ["+rules+"]")
	}
	byName := func() string {
		out, _ := n.Twill("trace", "-o", "json", client.Addrs[0].String(), "service/"+string(service.ID())) // The text is judged.
		return out
	}
	w.apply(t, egress(toPods))
	await(t, []attempt{asking(client.Host, lab.At(svc.TCP, n.Addrs[0], 80), false)})
	labtest.Contains(t, byName(), "cannot look the name up")
	if out := byName(); strings.Contains(out, "hairpin") {
		t.Errorf("a connection between two pods is taken for a hairpin: %s", out)
	}
	w.apply(t, egress(toPods+", {ports: [{port: 53, protocol: UDP}]}"))
	labtest.Eventually(t, func() error {
		if strings.Contains(byName(), "cannot look the name up") {
			return os.ErrPermission
		}
		return nil
	})
}
