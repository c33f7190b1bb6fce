package doctor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/internal/diagnose"
	"twill/internal/diagnose/probe"
	"twill/subnet"
)

// blocked tells of a peer that lives, and answers nothing over the overlay.
func (e *exam) blocked(ctx context.Context, p peer, found func(diagnose.Code, string, ...any) *diagnose.Finding) *diagnose.Finding {
	backend := e.node.Network.Backend
	if backend.Type == subnet.HostGW {
		return found(diagnose.TunnelBlocked, "Pod traffic does not pass between this node and %s", p.name).
			Fix("Run `twill doctor` there. If it finds nothing, the network drops packets with pod addresses: turn its source check off, or use vxlan")
	}
	port := e.node.TunnelPort(subnet.FamilyOf(p.PublicIP))
	if e.isClosed(ctx, p) {
		return found(diagnose.PeerDown, "Nothing on %s listens on %s", p.name, port).Seen("The machine refuses a datagram to that port").
			Fix("Start twill there, or see `twill status` there. If it serves, a firewall on the way rejects the port: open it")
	}
	f := found(diagnose.TunnelBlocked, "%s is blocked between this node and %s", port, p.name)
	if probe.Send(ctx, probe.Detour, probe.Address(backend.Type, p.Subnet), probe.Small, e.patience).Alive() {
		f.Summary = fmt.Sprintf("%s is blocked from %s to this node", port, p.name)
		f.Seen("A probe through the tunnel arrived, and was answered outside it")
	} else {
		f.Seen("A probe through the tunnel was not answered outside it either, so the way there is blocked, or no daemon runs there")
	}
	if backend.Type == subnet.WireGuard {
		f.Seen("WireGuard is as silent to a node whose key or PSK it does not know")
	}
	return f.Fix(fmt.Sprintf("Open %s between the nodes, in both directions, in their firewalls and the network's, "+
		"and forward it at any NAT between them, whose address the node behind it needs as --public-ip. Run `twill doctor` there too", port))
}

// looksTranslated reports whether one node is known by a private address, and another by a public one.
func looksTranslated(inside, outside netip.Addr) bool {
	carriers := netip.MustParsePrefix("100.64.0.0/10")
	isPrivate := func(addr netip.Addr) bool { return addr.IsPrivate() || carriers.Contains(addr) }
	return isPrivate(inside) && !isPrivate(outside)
}

// behindNAT completes a finding about a node whose address means nothing to another.
func (e *exam) behindNAT(f *diagnose.Finding, inside, outside netip.Addr) *diagnose.Finding {
	f.Seen("One node is known by the private address %s, and the other by the public address %s", inside, outside)
	family := subnet.FamilyOf(inside)
	if e.node.Network.Backend.PortOf(family) == 0 {
		return f.Fix("This backend does not cross NAT, so use vxlan or wireguard")
	}
	setting := map[subnet.Family]string{subnet.IPv4: "--public-ip", subnet.IPv6: "--public-ipv6"}[family]
	return f.Fix(fmt.Sprintf("Give the node at %s the NAT's address with %s, and have the NAT forward %s to it. "+
		"Or link the machines by a VPN, and name its interface with --iface", inside, setting, e.node.TunnelPort(family)))
}

// policyRouteTo returns the link and the table of the route to an address, unless that is the main table.
func policyRouteTo(to netip.Addr) (link string, table int) {
	routes, err := netlink.RouteGetWithOptions(to.AsSlice(), &netlink.RouteGetOptions{FIBMatch: true})
	if err != nil || len(routes) == 0 || routes[0].Table == unix.RT_TABLE_MAIN {
		return "", 0
	}
	by, err := netlink.LinkByIndex(routes[0].LinkIndex)
	if err != nil {
		return "", 0
	}
	return by.Attrs().Name, routes[0].Table
}

// isClosed reports whether a peer refuses a datagram to its tunnel's port. It does that while its daemon
// is stopped, where the daemon carries the packets.
func (e *exam) isClosed(ctx context.Context, p peer) bool {
	if !e.node.CarriedByDaemon(p.Subnet.Addr()) {
		return false
	}
	port := e.node.Network.Backend.PortOf(subnet.FamilyOf(p.PublicIP))
	conn, err := new(net.Dialer).DialContext(ctx, "udp", netip.AddrPortFrom(p.PublicIP, port).String())
	if err != nil {
		return false
	}
	defer conn.Close()
	// The peer limits its refusals to one a second, and the probes before this one have had their share.
	for range 2 {
		_ = conn.SetDeadline(time.Now().Add(e.patience / 4))
		if _, err = conn.Write(nil); err == nil {
			_, err = conn.Read(make([]byte, 1))
		}
		if errors.Is(err, unix.ECONNREFUSED) {
			return true
		}
	}
	return false
}
