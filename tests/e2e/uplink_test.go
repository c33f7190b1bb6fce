package e2e

import (
	"fmt"
	"testing"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
)

func TestTheAddressAndMTUAreThoseOfTheWayToPeers(t *testing.T) {
	t.Parallel()
	const dhcp = "ip addr change 192.0.2.1/24 dev eth0 valid_lft 86400 preferred_lft 86400; "
	for name, tc := range map[string]struct {
		script string
		flags  []string
		want   string
	}{
		"a floating host address":     {dhcp + "ip addr add 192.0.2.100/32 dev eth0", nil, "192.0.2.1 on eth0, MTU 1450"},
		"a floating secondary":        {dhcp + "ip addr add 192.0.2.100/24 dev eth0", nil, "192.0.2.1 on eth0, MTU 1450"},
		"the same, with a named link": {dhcp + "ip addr add 192.0.2.100/32 dev eth0", []string{"--iface", "eth0"}, "192.0.2.1 on eth0, MTU 1450"},
		"a route with an MTU":         {"ip route change 192.0.2.0/24 dev eth0 src 192.0.2.1 mtu 1400", nil, "192.0.2.1 on eth0, MTU 1350"},
		"an address on a wider link": {
			"ip link add wide mtu 9000 up type bridge; ip addr add 192.0.2.100/32 dev wide; ip route change 192.0.2.0/24 dev eth0 src 192.0.2.100",
			nil, "192.0.2.100 on eth0, MTU 1450",
		},
		"an address on the loopback": {
			"ip addr add 192.0.2.100/32 dev lo; ip route change 192.0.2.0/24 dev eth0 src 192.0.2.100", nil, "192.0.2.100 on eth0, MTU 1450",
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			labtest.NeedEngine(t, "nftables")
			b := labtest.Empty(t, labtest.On("nftables", lab.IPv4))
			n, peer := b.Machine(t), b.Machine(t)
			n.Flags = tc.flags
			labtest.Script(t, n.Host, n, tc.script)
			status := labtest.Start(t, n)
			if got := fmt.Sprintf("%s on %s, MTU %d", status.Uplinks[0].PublicIP, status.Uplinks[0].Interface, status.MTU); got != tc.want {
				t.Fatalf("the node has %s, want %s", got, tc.want)
			}
			labtest.Start(t, peer)
			labtest.ReachPod(t, labtest.Pod(t, peer, "far").Host, labtest.Pod(t, n, "near").Host)
			labtest.Eventually(t, func() error {
				_, err := n.Twill("doctor")
				return err
			})
		})
	}
}

func TestAFloatingIPv6AddressIsNotPublished(t *testing.T) {
	t.Parallel()
	labtest.NeedEngine(t, "nftables")
	n := labtest.Empty(t, labtest.On("nftables", lab.Dual)).Machine(t)
	own := n.Addrs[1]
	labtest.Script(t, n.Host, n, fmt.Sprintf("ip addr change %s/64 dev eth0 nodad valid_lft 86400 preferred_lft 86400; "+
		"ip addr add %s/128 dev eth0 nodad", own, own.Next().Next()))
	if got := labtest.Start(t, n).Uplinks[1].PublicIP; got != own {
		t.Errorf("the node is known as %s, want %s", got, own)
	}
}

func TestAnMTUAboveTheUplinksIsWarnedOf(t *testing.T) {
	t.Parallel()
	labtest.NeedEngine(t, "nftables")
	b := labtest.New(t, 1, labtest.On("nftables", lab.IPv4))
	if b.Kube != nil {
		t.Skip("the ConfigMap has the network config")
	}
	labtest.Contains(t, labtest.Twill(t, b.Nodes[0], "network", "set", "--mtu", "9000"), "eth0 carries only 1500")
}
