package trace

import (
	"bytes"
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/internal/diagnose"
	"twill/internal/firewall"
	"twill/internal/kernel"
	"twill/internal/layout"
	"twill/internal/netns"
	"twill/internal/pods"
	"twill/subnet"
	"twill/svc"
)

func linkHop(kind Kind, d Direction, link, unnamed string) Hop {
	hop := Hop{Kind: kind, Link: link, Direction: d, Summary: fmt.Sprintf("%s by %s", d, cmp.Or(link, unnamed))}
	if link != "" {
		hop.Object, hop.Command = "link "+link, diagnose.Shell("ip -d address show %s", link)
	}
	return hop
}

// podAt returns the record of the pod that a packet comes from or goes to, if it is on this node.
func (w *walker) podAt(addr netip.Addr) (pods.Record, bool) {
	pod, err := pods.Find(w.pods, addr.String())
	return pod, err == nil && w.at.here && !w.sample
}

// pod is the packet's start or end in a pod. d is as the pod sees it.
func (w *walker) pod(d Direction) {
	at := map[Direction]netip.AddrPort{Out: w.packet.From, In: w.packet.To}[d]
	hop := Hop{Kind: Pod, State: Expected, Summary: "pod " + at.Addr().String()}
	if pod, ok := w.podAt(at.Addr()); ok {
		hop.Summary, hop.Object, hop.Command = "pod "+pod.Title(), "the pod's namespace", diagnose.Shell("nsenter --net=%s ip address", pod.Netns)
		// That takes the privilege to enter namespaces, and the runtime's path of this one.
		_ = netns.Visit(pod.Netns, func() error {
			hop.State = Seen
			if d == In {
				w.checkListener(&hop)
			} else if _, err := askKernel(w.packet.To.Addr(), new(netlink.RouteGetOptions)); err != nil {
				hop.State, hop.Fault = Differs, diagnose.Found(diagnose.PodLink, "Pod %q has no route to %s", pod.Title(), w.packet.To.Addr()).
					Seen("`ip route get` in the pod says: %v", err).Fix("Start the pod again")
			}
			return nil
		})
	}
	w.add(hop)
}

// checkListener ends a request at a namespace where no socket waits for it.
func (w *walker) checkListener(hop *Hop) {
	f := svc.Frontend{Addr: w.packet.To, Protocol: w.packet.Protocol}
	if w.packet.Reply || f.Protocol == svc.SCTP || w.sample {
		return
	}
	var others []string
	for _, l := range kernel.Listeners() {
		if l.Answers(f) {
			return
		}
		others = append(others, l.String())
	}
	slices.Sort(others)
	hop.State, hop.Fault = Ends, diagnose.Found(diagnose.NotListening, "Nothing listens on %s", f).Seen("The sockets there are %v", others).
		Fix("Have the program listen on that address and port, or change the port that is asked for")
}

// socket is the packet's start or end in a process of the node.
func (w *walker) socket(d Direction) {
	hop := Hop{Kind: Socket, Summary: "a socket of the node", Object: "socket", Command: "ss -anp --" + w.packet.Protocol.String()}
	if d == In && w.at.here {
		w.checkListener(&hop)
	}
	w.add(hop)
}

func (w *walker) veth(d Direction, hairpin bool) {
	addr := map[Direction]netip.AddrPort{In: w.packet.From, Out: w.packet.To}[d].Addr()
	hop := linkHop(Veth, d, "", "the pod's veth")
	switch pod, ok := w.podAt(addr); {
	case ok:
		link, fault := w.node.CheckPort(pod, hairpin)
		if link != nil {
			hop = linkHop(Veth, d, link.Attrs().Name, "")
			hop.MTU, hop.Command = link.Attrs().MTU, diagnose.Shell("bridge -d link show dev %s", hop.Link)
		}
		hop.Fault = cmp.Or(w.node.CheckBridge(w.at.block(addr).Subnet), fault)
	case w.at.here && !w.sample:
		hop.State, hop.Fault = Ends, diagnose.Found(diagnose.NotListening, "No pod has the address %s", addr).Seen("It is in this node's subnet, and in no pod's record").Fix("See `twill pods`")
	}
	if hairpin {
		hop.Notes = []string{"that is the port that it came in by, which needs hairpin mode"}
	}
	w.add(hop)
}

func (w *walker) bridge(d Direction) {
	hop := linkHop(Bridge, d, layout.Bridge, "")
	if w.at.here {
		hop.Fault = w.node.CheckBridge(w.at.block(w.packet.To.Addr()).Subnet)
	}
	w.add(hop)
}

// uplink is the link by which the node reaches a neighbour outside, and returns its name if that is known.
func (w *walker) uplink(d Direction, neighbour netip.Addr) string {
	hop := linkHop(Uplink, d, "", "the uplink")
	if w.at.here {
		name := w.node.Underlay[w.family()].Name
		// Peers send to the node's address, whichever way the node would send to them.
		options := new(netlink.RouteGetOptions)
		if w.outer != nil {
			options.SrcAddr, options.Oif = w.outer.From.AsSlice(), map[bool]string{true: name}[w.node.Network.Backend.Type == subnet.VXLAN]
		}
		if way, err := askKernel(neighbour, options); err == nil && way.door == byUplink && (d == Out || w.siteOf(neighbour) == nil) {
			name = way.link
		}
		hop = linkHop(Uplink, d, name, "")
		if link, _ := kernel.FindLink(name); link != nil {
			hop.MTU = link.Attrs().MTU
		}
		if name == w.node.Underlay[w.family()].Name {
			hop.Fault = w.node.CheckUplink(w.family())
		}
	}
	w.add(hop)
	return hop.Link
}

// tunnel returns the hop through the node's tunnel device.
func (w *walker) tunnel(d Direction) Hop {
	hop := linkHop(Tunnel, d, w.node.Tunnel(w.packet.To.Addr()), "")
	hop.MTU = w.node.MTU()
	if w.at.here {
		if hop.Fault = w.node.CheckTunnel(w.at.block(w.packet.To.Addr()).Subnet); hop.Fault == nil && !w.node.Running && w.node.Network.Backend.Type == subnet.UDP {
			hop.Fault = diagnose.Stopped("On the udp backend, the daemon itself carries the packets between nodes")
		}
	}
	return hop
}

// wrap takes the packet into the tunnel, and the tunnel's packet out of the node.
func (w *walker) wrap(way way) {
	if w.stopped {
		return
	}
	to := w.packet.To.Addr()
	peer, hop := w.siteOf(to), w.tunnel(Out)
	outer := &Outer{w.at.block(to).PublicIP, netip.AddrPortFrom(peer.block(to).PublicIP, w.node.Network.Backend.Port)}
	if w.at.here {
		if outer.From = w.node.Underlay[w.family()].Addr; hop.Fault == nil && w.node.Network.Backend.Type == subnet.VXLAN {
			hop.Command, hop.Fault = diagnose.Shell("bridge fdb show dev %s", hop.Link), w.checkEntries(way, peer)
		}
	}
	w.add(hop)
	w.outer = outer
	w.filterOuter(firewall.Output, "")
	w.uplink(Out, outer.To.Addr())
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
	case i < 0 || !bytes.Contains(bytes.ToLower(block.BackendData), []byte(neighbours[i].HardwareAddr.String())):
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
		w.filterOuter(firewall.Prerouting, link)
		if _, err := askKernel(w.node.Underlay[w.family()].Addr, options); failsReversePath(err, w.node.Underlay[w.family()].Addr, link) {
			w.add(Hop{Kind: Route, Summary: "route for the tunnel's packet", Fault: reversePath(w.outer.From, w.node.Underlay[w.family()].Addr, link)})
		}
		w.filterOuter(firewall.Input, link)
	}
	w.outer = nil
	hop := w.tunnel(In)
	w.packet.In = hop.Link
	w.add(hop)
}

// filterOuter puts the tunnel's own packet to the kernel's rules. Each direction is a connection of its own.
func (w *walker) filterOuter(hook firewall.Hook, in string) {
	if w.at.here && !w.stopped {
		p := firewall.Packet{From: netip.AddrPortFrom(w.outer.From, 0), To: w.outer.To, Original: w.outer.To, Protocol: svc.UDP, In: in, Local: w.at.isOwn}
		if hook == firewall.Output {
			p.Out = w.node.Underlay[w.family()].Name
		}
		w.obey(hook, w.rules.Run(hook, p))
	}
}
