package trace

import (
	"bytes"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"twill/internal/diagnose"
	"twill/internal/fastpath"
	"twill/internal/linux/kernel"
	"twill/internal/linux/wgdevice"
	"twill/internal/netfilter/simulate"
	"twill/internal/node/peerdata"
	"twill/subnet"
	"twill/svc"
)

// tunnel returns the hop through the node's tunnel device.
func (w *walker) tunnel(d Direction) Hop {
	hop := linkHop(Tunnel, d, w.node.Tunnel(w.packet.To.Addr()), "")
	hop.MTU = w.node.MTU()
	if w.at.here {
		if hop.Fault = w.node.CheckTunnel(w.at.block(w.packet.To.Addr()).Subnet); hop.Fault == nil && !w.node.Running && w.node.CarriedByDaemon(w.packet.To.Addr()) {
			hop.Fault = w.node.Idle(fmt.Sprintf("On the %s backend, the daemon itself carries the packets between nodes", w.node.Network.Backend.Type))
		}
		if w.isFast(d, hop.Link) {
			hop.Notes = []string{"once answered, the connection goes straight between here and the pod's veth, by the fast path; one packet a second still takes this way"}
		}
	}
	return hop
}

// isFast reports whether the fast path would take a connection that passes a tunnel.
func (w *walker) isFast(d Direction, tunnel string) bool {
	before, after := w.crossing.before, w.crossing.after
	pod, ok := w.podAt(map[Direction]netip.AddrPort{Out: w.packet.From, In: w.packet.To}[d].Addr())
	return ok && w.node.Network.Backend.FastPath && w.packet.Protocol != svc.SCTP && before.From == after.From && before.To == after.To &&
		fastpath.IsOn(tunnel) && fastpath.IsOn(pod.Veth())
}

// wrap takes the packet into the tunnel, and the tunnel's packet out of the node.
func (w *walker) wrap(way way) {
	if w.stopped {
		return
	}
	peer, hop, backend := w.siteOf(w.packet.To.Addr()), w.tunnel(Out), w.node.Network.Backend
	if peer == nil {
		hop.State, hop.Notes = Expected, append(hop.Notes, "another program's route leads into the tunnel, and twill follows it no further")
		w.add(hop)
		w.stopped = true
		return
	}
	to := peerdata.Endpoint(backend, w.node.Underlay, peer.lease, w.family())
	outer := &Outer{w.at.block(to.Addr()).PublicIP, to}
	if w.at.here {
		outer.From = w.node.Underlay[subnet.FamilyOf(to.Addr())].Addr
	}
	switch {
	case backend.Type == subnet.WireGuard:
		if hop.Summary += ", encrypted"; w.at.here && hop.Fault == nil && !w.node.CarriedByDaemon(w.packet.To.Addr()) {
			hop.Command, hop.Fault = diagnose.Shell("wg show %s", hop.Link), w.checkKey(hop.Link, peer)
		}
	case backend.Type == subnet.VXLAN && w.at.here && hop.Fault == nil:
		hop.Command, hop.Fault = diagnose.Shell("bridge fdb show dev %s", hop.Link), w.checkEntries(way, peer)
	}
	w.add(hop)
	w.outer = outer
	w.filterOuter(simulate.Output, "")
	w.uplink(Out, outer.To.Addr())
}

// checkKey looks for the peer in a WireGuard device of the kernel's.
func (w *walker) checkKey(name string, peer *site) *diagnose.Finding {
	block := peer.block(w.packet.To.Addr())
	published, _ := peerdata.ParseWireGuard(block.BackendData) // Without a key there is no route to get here by.
	device, err := wgdevice.Read(name)
	if err != nil || slices.ContainsFunc(device.Peers, func(p wgtypes.Peer) bool {
		return bytes.Equal(p.PublicKey[:], published.PublicKey) && slices.ContainsFunc(p.AllowedIPs, func(n net.IPNet) bool { return kernel.Prefix(&n) == block.Subnet })
	}) {
		return nil // The device's own check has passed a moment ago.
	}
	return w.node.Restore(diagnose.Found(diagnose.TunnelEntry, "%s does not know the way to %s", name, peer.name).
		Seen("`wg show %s allowed-ips` lacks %s with the key of its lease, %s", name, block.Subnet, block.BackendData))
}

// checkEntries follows a route's gateway to a MAC, and that to a node's address.
func (w *walker) checkEntries(way way, peer *site) *diagnose.Finding {
	link, err := netlink.LinkByName(way.link)
	if err != nil {
		return nil // The device's own check has passed a moment ago.
	}
	neighbours, _ := netlink.NeighList(link.Attrs().Index, netlink.FAMILY_ALL) // What cannot be read is missing.
	forwarding, _ := netlink.NeighList(link.Attrs().Index, unix.AF_BRIDGE)
	f, block := diagnose.Found(diagnose.TunnelEntry, "%s does not know the way to %s", way.link, peer.name), peer.block(way.gateway)
	i := slices.IndexFunc(neighbours, func(n netlink.Neigh) bool { return kernel.Addr(n.IP) == way.gateway && len(n.HardwareAddr) > 0 })
	switch {
	case i < 0 || !peerdata.HasMAC(block.BackendData, neighbours[i].HardwareAddr):
		return w.node.Restore(f.Seen("`ip neigh show dev %s` lacks %s with the MAC of its lease, %s", way.link, way.gateway, block.BackendData))
	case !slices.ContainsFunc(forwarding, func(n netlink.Neigh) bool {
		return bytes.Equal(n.HardwareAddr, neighbours[i].HardwareAddr) && kernel.Addr(n.IP) == block.PublicIP
	}):
		return w.node.Restore(f.Seen("`bridge fdb show dev %s` lacks %s with dst %s", way.link, neighbours[i].HardwareAddr, block.PublicIP))
	}
	return nil
}

// unwrap takes the tunnel's packet into the node, and the packet out of the tunnel.
func (w *walker) unwrap() {
	link := w.uplink(In, w.outer.From)
	if w.at.here {
		options := &netlink.RouteGetOptions{Iif: link, SrcAddr: w.outer.From.AsSlice()}
		w.filterOuter(simulate.Prerouting, link)
		own := w.node.Underlay[subnet.FamilyOf(w.outer.From)].Addr
		if _, err := askKernel(own, options); failsReversePath(err, own, link) {
			w.add(Hop{Kind: Route, Summary: "route for the tunnel's packet", Fault: reversePath(w.outer.From, own, link)})
		}
		w.filterOuter(simulate.Input, link)
	}
	w.outer = nil
	hop := w.tunnel(In)
	w.packet.In = hop.Link
	w.add(hop)
}

// filterOuter puts the tunnel's own packet to the kernel's rules. Each direction is a connection of its own.
func (w *walker) filterOuter(hook simulate.Hook, in string) {
	if w.at.here && !w.stopped {
		p := simulate.Packet{From: netip.AddrPortFrom(w.outer.From, 0), To: w.outer.To, Original: w.outer.To, Protocol: svc.UDP, In: in, Local: w.at.isOwn}
		if p.Outer, p.IPIP = true, w.node.Network.Backend.Type == subnet.IPIP; hook == simulate.Output {
			p.Out = w.node.Underlay[subnet.FamilyOf(w.outer.From)].Name
		}
		w.obey(hook, w.rules.Run(hook, p))
	}
}
