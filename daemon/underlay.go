package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/backend"
	"twill/internal/ipmath"
	"twill/internal/kernel"
	"twill/internal/layout"
	"twill/internal/statefile"
	"twill/subnet"
)

// A candidate is an address of the node that tunnel packets could leave from.
type candidate struct {
	link   *netlink.LinkAttrs
	prefix netip.Prefix
	// dynamic says that the address will expire.
	dynamic bool
}

type candidates []candidate

// listCandidates returns the usable addresses outside the overlay, those that last first.
func listCandidates() (candidates, error) {
	addrs, err := kernel.NodeAddresses()
	if err != nil {
		return nil, err
	}
	var all candidates
	for _, a := range addrs {
		const unusable = unix.IFA_F_DEPRECATED | unix.IFA_F_TENTATIVE | unix.IFA_F_DADFAILED
		if a.Flags&unusable == 0 && a.Link.Name != layout.KubeIPVS && !layout.IsOverlay(a.Link.Name) {
			all = append(all, candidate{a.Link, a.Prefix, a.Flags&unix.IFA_F_PERMANENT == 0})
		}
	}
	slices.SortStableFunc(all, func(a, b candidate) int {
		rank := map[bool]int{true: 1}
		return rank[a.dynamic] - rank[b.dynamic]
	})
	return all, nil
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
	// The kernel prefers a temporary IPv6 address, which a node must not be known by.
	source := all.with(kernel.Addr(routes[0].Src))
	if source != nil && source.dynamic {
		return all.first(func(c candidate) bool { return c.link.Index == source.link.Index && c.prefix.Addr().Is4() == dst.Is4() })
	}
	return source
}

// findUnderlay chooses the uplink of each family. One interface serves both, unless a public
// address says otherwise.
func (d *Daemon) findUnderlay(ctx context.Context, network subnet.Config) (backend.Underlay, error) {
	all, err := listCandidates()
	if err != nil {
		return nil, err
	}
	had := d.state.get().Uplinks
	chosen, err := d.chooseUplink(ctx, all, network.Ranges[0], had)
	if err != nil {
		return nil, err
	}
	underlay := backend.Underlay{}
	for _, r := range network.Ranges {
		public := d.config.PublicIP
		if r.Family() == subnet.IPv6 {
			public = d.config.PublicIPv6
		}
		own := slices.DeleteFunc(slices.Clone(all), func(c candidate) bool {
			return c.link.Index != chosen.link.Index || subnet.FamilyOf(c.prefix.Addr()) != r.Family()
		})
		var pinned *candidate
		if chosen.exact {
			pinned = own.with(chosen.prefix.Addr())
		}
		c := cmp.Or(pinned, own.with(public), own.with(had...), own.with(chosen.prefix.Addr()), own.first(func(candidate) bool { return true }), all.with(public))
		if c == nil {
			return nil, fmt.Errorf("the network has %s, but the uplink %s has no such address; give it one, or choose another with --iface", r.Family(), chosen.link.Name)
		}
		underlay[r.Family()] = backend.Uplink{
			Name: c.link.Name, Index: c.link.Index, MTU: c.link.MTU, Addr: c.prefix.Addr(), PublicIP: cmp.Or(public, c.prefix.Addr()),
		}
	}
	return underlay, nil
}

// A choice is an uplink. Unless it is exact, only its interface was chosen.
type choice struct {
	*candidate
	exact bool
}

func (d *Daemon) chooseUplink(ctx context.Context, all candidates, r subnet.Range, had []netip.Addr) (choice, error) {
	if c := &d.config; len(c.Interfaces)+len(c.InterfacePatterns) > 0 || c.CanReach.IsValid() {
		return d.namedUplink(all)
	}
	// The address in use stays in use, so that a new route does not move a running node.
	if c := cmp.Or(all.with(d.config.PublicIP), all.with(d.config.PublicIPv6), all.with(had...)); c != nil {
		return choice{candidate: c}, nil
	}
	// Peers know a node that ran flannel by its default route's address. For any other, the way to
	// the store is the better guess: virtual machines often share the address of a NAT interface.
	if len(had) > 0 || !statefile.Exists(d.config.Paths.SubnetFile) {
		for _, addr := range d.storeAddrs(ctx) {
			if c := all.toward(addr); c != nil {
				return choice{candidate: c}, nil
			}
		}
	}
	routes, _ := kernel.Dump(func() ([]netlink.Route, error) { return netlink.RouteList(nil, netlink.FAMILY_ALL) })
	for _, route := range routes {
		for _, hop := range append(route.MultiPath, &netlink.NexthopInfo{LinkIndex: route.LinkIndex}) {
			c := all.first(func(c candidate) bool { return c.link.Index == hop.LinkIndex })
			if c != nil && kernel.Prefix(route.Dst) == ipmath.Default(r.Network.Addr()) {
				return choice{candidate: c}, nil
			}
		}
	}
	return choice{}, errors.New("no interface leads to the store, and none has the default route; name the one that reaches the other nodes with --iface")
}

// namedUplink follows the flags, in flanneld's order.
func (d *Daemon) namedUplink(all candidates) (choice, error) {
	var tests []func(string) bool
	for _, name := range d.config.Interfaces {
		tests = append(tests, func(text string) bool {
			addr, err := netip.ParseAddr(name)
			return text == name || err == nil && text == addr.String()
		})
	}
	for _, pattern := range d.config.InterfacePatterns {
		tests = append(tests, pattern.MatchString)
	}
	for _, test := range tests {
		if c := all.first(func(c candidate) bool { return test(c.prefix.Addr().String()) }); c != nil {
			return choice{c, true}, nil
		}
		if c := all.first(func(c candidate) bool { return test(c.link.Name) }); c != nil {
			return choice{c, false}, nil
		}
	}
	if d.config.CanReach.IsValid() {
		if c := all.toward(d.config.CanReach); c != nil {
			return choice{c, true}, nil
		}
	}
	var have []string
	for _, c := range all {
		have = append(have, fmt.Sprintf("%s (%s)", c.link.Name, c.prefix.Addr()))
	}
	return choice{}, fmt.Errorf("no interface with an address matches --iface, --iface-regex or --iface-can-reach; this node has %v", have)
}

func (d *Daemon) storeAddrs(ctx context.Context) (addrs []netip.Addr) {
	ctx, cancel := context.WithTimeout(ctx, storePatience)
	defer cancel()
	hosts, _ := d.config.Store.Hosts() // New has checked them.
	for _, hostPort := range hosts {
		host, _, _ := net.SplitHostPort(hostPort)
		found, _ := net.DefaultResolver.LookupNetIP(ctx, "ip", host) // The store's client reports a failure.
		for _, addr := range found {
			addrs = append(addrs, addr.Unmap())
		}
	}
	return addrs
}
