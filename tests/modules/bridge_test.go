package modules

import (
	"os"
	"testing"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/svc"
)

// startBesideGuests starts a node on a kernel that has yet to load br_netfilter, and returns a pod of it. The
// guests of another bridge must not notice. A boot has only one such moment.
func startBesideGuests(t *testing.T, b *labtest.Bed, n *lab.Node) *lab.Pod {
	t.Helper()
	one, two := labtest.Guests(t, n)
	if _, err := os.Stat("/sys/module/br_netfilter"); err == nil {
		t.Fatal("br_netfilter was loaded before twill started")
	}
	labtest.Start(t, n)
	labtest.Contains(t, labtest.Script(t, n.Host, n, "sysctl net.bridge"),
		"call-iptables = 0", "call-ip6tables = 0", "call-arptables = 0")
	labtest.Ask(t, one, lab.At(svc.TCP, two.Addrs[0], labtest.EchoPort))
	client, server := labtest.Pod(t, n, "client"), labtest.Pod(t, n, "server")
	labtest.Reach(t, client.Host, lab.At(svc.TCP, b.Put(t, labtest.Web("web", server.Host)).ClusterIPs[0], 80))
	return server
}
