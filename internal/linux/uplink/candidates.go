package uplink

import (
	"cmp"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/internal/ipmath"
	"twill/internal/linux/kernel"
	"twill/internal/node/layout"
)

// A candidate is an address of the node that tunnel packets could leave from.
type candidate struct {
	link   *netlink.LinkAttrs
	prefix netip.Prefix
	// flags holds the kernel's IFA_F bits.
	flags int
}

type candidates []candidate

// listCandidates returns the usable addresses outside the overlay, those that are most surely the node's own first.
func listCandidates() (candidates, error) {
	addrs, err := kernel.NodeAddresses()
	if err != nil {
		return nil, err
	}
	var all candidates
	for _, a := range addrs {
		const unusable = unix.IFA_F_DEPRECATED | unix.IFA_F_TENTATIVE | unix.IFA_F_DADFAILED
		if a.Flags&unusable == 0 && a.Link.Name != layout.KubeIPVS && !layout.IsOverlay(a.Link.Name) {
			all = append(all, candidate{link: a.Link, prefix: a.Prefix, flags: a.Flags})
		}
	}
	slices.SortStableFunc(all, func(a, b candidate) int { return cmp.Compare(a.doubt(), b.doubt()) })
	return all, nil
}

// doubt says how likely an address is to leave the node. keepalived, kube-vip and their like add a floating one by
// hand, as a host address or beside another of its subnet.
func (c candidate) doubt() int {
	permanent := c.flags&unix.IFA_F_PERMANENT != 0
	switch {
	// One bit marks IPv4's secondary addresses and IPv6's temporary ones.
	case c.flags&unix.IFA_F_SECONDARY != 0:
		return 3
	case c.prefix.IsSingleIP() && permanent:
		return 2
	case c.prefix.Addr().Is6() && !permanent:
		return 1
	}
	return 0
}

func (all candidates) first(test func(candidate) bool) *candidate {
	if i := slices.IndexFunc(all, test); i >= 0 {
		return &all[i]
	}
	return nil
}

func (all candidates) with(addrs ...netip.Addr) *candidate {
	return all.first(func(c candidate) bool { return slices.Contains(addrs, c.prefix.Addr()) })
}

// toward returns the address that the node's packets to dst leave from.
func (all candidates) toward(dst netip.Addr) *candidate {
	routes, _ := netlink.RouteGet(dst.AsSlice()) // Without a route, there is none.
	if len(routes) == 0 {
		return nil
	}
	source := all.with(kernel.Addr(routes[0].Src))
	if source == nil || dst.Is4() || source.prefix.Addr() == dst || routeTo(dst).Src != nil {
		return source
	}
	// Where the route names no source, IPv6 prefers a temporary address, and then the newest.
	return all.first(func(c candidate) bool { return c.link.Index == source.link.Index && c.prefix.Addr().Is6() })
}

// towardAmong returns the first of the addresses that lead to some others, if it is among a few.
func (all candidates) towardAmong(others []netip.Addr, few candidates) *candidate {
	for _, to := range others {
		// A store on this machine may be at a floating address, which says nothing of the way to other nodes.
		if source := all.toward(to); source != nil && all.with(to) == nil && few.with(source.prefix.Addr()) != nil {
			return source
		}
	}
	return nil
}

// routeTo returns the route that the kernel takes to an address as it is configured, without what ICMP has said of the
// path since. It is the zero Route if there is none.
func routeTo(dst netip.Addr) netlink.Route {
	routes, _ := netlink.RouteGetWithOptions(dst.AsSlice(), &netlink.RouteGetOptions{FIBMatch: true})
	if len(routes) == 0 {
		return netlink.Route{}
	}
	return routes[0]
}

// defaultRoutes returns those of an address's family, the best first.
func defaultRoutes(family netip.Addr) []netlink.Route {
	routes, _ := kernel.Dump(func() ([]netlink.Route, error) { return netlink.RouteList(nil, netlink.FAMILY_ALL) })
	return slices.DeleteFunc(routes, func(r netlink.Route) bool { return kernel.Prefix(r.Dst) != ipmath.Default(family) })
}

// firstLink returns the index of the link that a route, or the first of its paths, leaves by.
func firstLink(route netlink.Route) int {
	if len(route.MultiPath) > 0 {
		return route.MultiPath[0].LinkIndex
	}
	return route.LinkIndex
}

// egress returns the link by which packets from an address leave for other nodes, and the largest that may. The store
// stands for those nodes, or else the address's own subnet.
func (c candidate) egress(store []netip.Addr) (link *netlink.LinkAttrs, mtu int) {
	addr := c.prefix.Addr()
	var routes []netlink.Route
	for _, to := range append(slices.Clone(store), ipmath.Last(c.prefix).Prev()) {
		if route := routeTo(to); to.Is4() == addr.Is4() && route.Type == unix.RTN_UNICAST {
			routes = append(routes, route)
		}
	}
	link = c.link
	// A route may name the address of another link as its source.
	way := slices.IndexFunc(routes, func(r netlink.Route) bool { return kernel.Addr(r.Src) == addr })
	if way < 0 && c.carriesNothing() {
		// Routed fabrics keep a node's address on such a link, and lead it out by the default route.
		routes, way = append(routes, defaultRoutes(addr)...), 0
	}
	if way >= 0 && way < len(routes) {
		if out, err := netlink.LinkByIndex(firstLink(routes[way])); err == nil {
			link = out.Attrs()
		}
	}
	if i := slices.IndexFunc(routes, func(r netlink.Route) bool { return firstLink(r) == link.Index }); i >= 0 && routes[i].MTU > 0 {
		return link, min(link.MTU, routes[i].MTU)
	}
	return link, link.MTU
}

// carriesNothing reports whether the address is on the loopback device, or on a dummy one.
func (c candidate) carriesNothing() bool {
	if c.link.Flags&net.FlagLoopback != 0 {
		return true
	}
	if c.link.RawFlags&unix.IFF_NOARP == 0 {
		return false
	}
	link, err := netlink.LinkByIndex(c.link.Index)
	return err == nil && link.Type() == "dummy"
}
