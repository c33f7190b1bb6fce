package vxlan

import (
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/backend"
	"twill/internal/diagnose/explain"
	"twill/internal/node/layout"
	"twill/internal/node/peerdata"
	"twill/subnet"
)

// Explain tells a diagnosis how one family is carried to a peer.
func Explain(o backend.Options, peer subnet.Lease, family subnet.Family) explain.Tunnel {
	block, _ := peer.Block(family)
	name := layout.Tunnel(o.Network.Backend, family)
	return explain.Tunnel{
		Gateway:       block.Subnet.Addr(),
		IPProtocol:    unix.IPPROTO_UDP,
		To:            netip.AddrPortFrom(block.PublicIP, o.Network.Backend.PortOf(family)),
		BoundToUplink: true,
		Entries:       []string{"bridge", "fdb", "show", "dev", name},
		Lacks:         func(gateway netip.Addr) string { return lacks(name, gateway, block) },
	}
}

// lacks follows a route's gateway to a MAC, and that to a node's address.
func lacks(name string, gateway netip.Addr, peer subnet.Block) string {
	link, err := netlink.LinkByName(name)
	if err != nil {
		return "" // The device has its own check.
	}
	d := device{index: link.Attrs().Index}
	have, _ := d.readEntries() // What cannot be read is missing.
	m, err := peerdata.ParseMAC(peer.BackendData)
	switch {
	case err != nil || have.neighbours[gateway] != m:
		return fmt.Sprintf("`ip neigh show dev %s` lacks %s with the MAC of its lease, %s", name, gateway, peer.BackendData)
	case have.forwarding[m] != peer.PublicIP:
		return fmt.Sprintf("`bridge fdb show dev %s` lacks %s with dst %s", name, net.HardwareAddr(m[:]), peer.PublicIP)
	}
	return ""
}
