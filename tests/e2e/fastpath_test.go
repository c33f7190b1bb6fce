package e2e

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/internal/linux/kernel"
	"twill/svc"
)

// newFastDuo leaves a test out on a kernel without the fast path, once that is seen to fall back.
func newFastDuo(t *testing.T) *duo {
	t.Parallel()
	labtest.NeedRoot(t)
	d := newDuo(t, lab.Options{Stack: lab.Dual, Backend: labtest.FastPath})
	status := labtest.Ready(t, d.Nodes[0])
	if want := map[bool]string{true: "on", false: "off, since the kernel lacks"}[kernel.AtLeast(6, 6)]; !strings.HasPrefix(status.FastPath, want) || len(status.Problems) > 0 {
		t.Fatalf("want the fast path %s, in %+v", want, status)
	} else if want != "on" {
		t.Skip("the fast path is ", status.FastPath)
	}
	return d
}

// onBridge returns which share of a connection's packets cross a node's bridge, and the TTLs with which its requests arrive.
func (d *duo) onBridge(t *testing.T, n *lab.Node, conn *lab.Conn) (share float64, ttls []byte) {
	t.Helper()
	const asks = 50
	node, err := n.Capture()
	labtest.Check(t, err)
	pod, err := d.server.Capture()
	labtest.Check(t, err)
	for range asks {
		_, err := conn.Ask(0)
		labtest.Check(t, err)
	}
	client := netip.MustParseAddrPort(conn.LocalAddr().String())
	crossed, err := node.Stop()
	arrived, failure := pod.Stop()
	labtest.Check(t, errors.Join(err, failure))
	for _, p := range crossed {
		if p.Link == "cni0" && (p.From == client || p.To == client) {
			share += 1.0 / (2 * asks)
		}
	}
	for _, p := range arrived {
		if p.From == client {
			ttls = append(ttls, p.Start[map[bool]int{true: 8, false: 7}[client.Addr().Is4()]])
		}
	}
	return share, slices.Compact(ttls)
}

func (d *duo) awaitPath(t *testing.T, n *lab.Node, conn *lab.Conn, fast bool) {
	t.Helper()
	labtest.Eventually(t, func() error {
		share, ttls := d.onBridge(t, n, conn)
		if !slices.Equal(ttls, []byte{62}) {
			t.Fatalf("requests arrive with the TTLs %v, after two routers", ttls)
		}
		if fast && share > 0.1 || !fast && share < 0.99 {
			return fmt.Errorf("%.2f of the packets to %s cross the bridge of %s", share, conn.RemoteAddr(), n.Name)
		}
		return nil
	})
}

// isAnswered sends one datagram.
func isAnswered(conn *lab.Conn) bool {
	_, failure := conn.Write([]byte("anyone?"))
	if errors.Join(failure, conn.SetReadDeadline(time.Now().Add(labtest.Glance()))) == nil {
		_, failure = conn.Read(make([]byte, 100))
	}
	return failure == nil
}

func TestFastPathTakesWhatIsNotTranslated(t *testing.T) {
	d := newFastDuo(t)
	for i, addr := range d.server.Addrs {
		for _, protocol := range []svc.Protocol{svc.TCP, svc.UDP} {
			direct := labtest.Dial(t, d.client.Host, lab.At(protocol, addr, labtest.EchoPort))
			service := labtest.Dial(t, d.client.Host, lab.At(protocol, d.service.ClusterIPs[i], 80))
			for _, n := range d.Nodes {
				d.awaitPath(t, n, direct, true)
				d.awaitPath(t, n, service, n != d.Nodes[0])
			}
		}
	}
	for to, want := range map[string]int{d.server.Addrs[0].String() + ":8080": 2, "web": 0} {
		if text := labtest.Twill(t, d.Nodes[0], "trace", "client", to, "-o", "json"); strings.Count(text, "by the fast path") != want {
			t.Errorf("want the fast path named %d times in:\n%s", want, text)
		}
	}
	// The ordinary path takes over from a daemon that dies.
	conn := labtest.Dial(t, d.client.Host, lab.At(svc.UDP, d.server.Addrs[0], labtest.EchoPort))
	d.awaitPath(t, d.Nodes[0], conn, true)
	d.Nodes[0].Kill()
	d.awaitPath(t, d.Nodes[0], conn, false)
}

func TestFastPathObeysTheFirewall(t *testing.T) {
	d := newFastDuo(t)
	to := lab.At(svc.UDP, d.server.Addrs[0], labtest.EchoPort)
	for _, n := range d.Nodes {
		conn := labtest.Dial(t, d.client.Host, to)
		d.awaitPath(t, n, conn, true)
		labtest.Script(t, n.Host, n, `nft 'add table inet guard; add chain inet guard forward { type filter hook forward priority 0; }; add rule inet guard forward udp dport 8080 drop'`)
		if _, err := d.client.Ask(to, labtest.Glance()); err == nil {
			t.Errorf("a new flow has passed the firewall of %s", n.Name)
		}
		labtest.Eventually(t, func() error {
			if isAnswered(conn) {
				return fmt.Errorf("a busy flow still passes the firewall of %s", n.Name)
			}
			return nil
		})
		labtest.Sh(t, n.Host, "nft delete table inet guard")
	}
}

func TestFastPathLeavesShapedPodsAndSpentTTLsAlone(t *testing.T) {
	d := newFastDuo(t)
	node := d.Nodes[0]
	for _, addr := range d.server.Addrs {
		conn := labtest.Dial(t, d.client.Host, lab.At(svc.UDP, addr, labtest.EchoPort))
		d.awaitPath(t, node, conn, true)
		if socket := conn.Conn.(*net.UDPConn); addr.Is4() {
			labtest.Check(t, ipv4.NewConn(socket).SetTTL(2))
		} else {
			labtest.Check(t, ipv6.NewConn(socket).SetHopLimit(2))
		}
		if isAnswered(conn) {
			t.Errorf("a packet to %s with a TTL of 2 has passed two routers", addr)
		}
	}
	conn := labtest.Dial(t, d.client.Host, lab.At(svc.UDP, d.server.Addrs[0], labtest.EchoPort))
	// This is where the bandwidth plugin limits what a pod sends.
	const veth = `dev=$(ip -br link show master cni0 | grep -om1 '^veth[0-9a-f]*'); `
	labtest.Script(t, node.Host, node, veth+"tc qdisc add dev $dev ingress")
	d.awaitPath(t, node, conn, false)
	labtest.Script(t, node.Host, node, veth+"tc qdisc del dev $dev ingress")
	d.awaitPath(t, node, conn, true)
}
