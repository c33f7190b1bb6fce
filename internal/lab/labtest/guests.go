package labtest

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/vishvananda/netlink"

	"twill/internal/lab"
)

// Guests gives a node a bridge of its own with two virtual machines that answer on EchoPort, and a firewall that
// forwards nothing.
func Guests(t testing.TB, n *lab.Node) (one, two *lab.Host) {
	t.Helper()
	Script(t, n.Host, n, `ip link add br0 up type bridge
		nft 'add table inet host; add chain inet host forward { type filter hook forward priority 0; policy drop; }'`)
	guest := func(number int) *lab.Host {
		h, err := lab.NewHost(fmt.Sprint("guest", number))
		Check(t, err)
		t.Cleanup(h.Destroy)
		Check(t, n.Do(func() error {
			veth := netlink.NewVeth(netlink.NewLinkAttrs())
			veth.Name, veth.PeerName, veth.PeerNamespace = h.Name, "eth0", netlink.NsFd(h.Fd())
			return netlink.LinkAdd(veth)
		}))
		Sh(t, n.Host, "ip link set "+h.Name+" master br0 up")
		addr := netip.MustParsePrefix(fmt.Sprintf("198.51.100.%d/24", number))
		h.Addrs = []netip.Addr{addr.Addr()}
		Check(t, h.Configure("eth0", []netip.Prefix{addr}, nil))
		Serve(t, h, EchoPort)
		return h
	}
	return guest(1), guest(2)
}
