package wireguard

import (
	"bytes"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"twill/backend"
	"twill/internal/diagnose/explain"
	"twill/internal/linux/kernel"
	"twill/internal/linux/wgdevice"
	"twill/internal/node/layout"
	"twill/internal/node/peerdata"
	"twill/subnet"
)

// Explain tells a diagnosis how one family is carried to a peer.
func Explain(o backend.Options, peer subnet.Lease, family subnet.Family) explain.Tunnel {
	block, _ := peer.Block(family)
	name := layout.Tunnel(o.Network.Backend, family)
	return explain.Tunnel{
		IPProtocol: unix.IPPROTO_UDP,
		To:         peerdata.Endpoint(o.Network.Backend, o.Underlay, peer, family),
		Encrypted:  true,
		Entries:    []string{"wg", "show", name},
		Lacks:      func(netip.Addr) string { return lacks(name, block) },
	}
}

// lacks looks for a peer in a device of the kernel's kind.
func lacks(name string, peer subnet.Block) string {
	device, err := wgdevice.Read(name)
	if err != nil {
		return "" // The device has its own check.
	}
	published, _ := peerdata.ParseWireGuard(peer.BackendData) // Without a key there is no route to get here by.
	isSubnet := func(n net.IPNet) bool { return kernel.Prefix(&n) == peer.Subnet }
	for _, p := range device.Peers {
		if bytes.Equal(p.PublicKey[:], published.PublicKey) && slices.ContainsFunc(p.AllowedIPs, isSubnet) {
			return ""
		}
	}
	return fmt.Sprintf("`wg show %s allowed-ips` lacks %s with the key of its lease, %s", name, peer.Subnet, peer.BackendData)
}
