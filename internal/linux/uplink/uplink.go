// Package uplink chooses the interface and the address by which a node reaches the others.
package uplink

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/backend"
	"twill/internal/ipmath"
	"twill/internal/linux/kernel"
	"twill/internal/node/layout"
	"twill/internal/node/statefile"
	"twill/subnet"
)

// Settings is what the operator says about the choice.
type Settings struct {
	// Interfaces, Patterns and CanReach choose the uplink, and are tried in this order.
	Interfaces []string
	Patterns   []*regexp.Regexp
	CanReach   netip.Addr
	// PublicIP and PublicIPv6 are what peers are told, if that is not the uplink's address.
	PublicIP, PublicIPv6 netip.Addr
	// SubnetFile exists on a node that has run flannel.
	SubnetFile string
}

// Has reports whether the machine has one of some addresses.
func Has(addrs []netip.Addr) (bool, error) {
	all, err := listCandidates()
	return all.with(addrs...) != nil, err
}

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
	var lasting, dynamic candidates
	for _, a := range addrs {
		const unusable = unix.IFA_F_DEPRECATED | unix.IFA_F_TENTATIVE | unix.IFA_F_DADFAILED
		switch {
		case a.Flags&unusable != 0 || a.Link.Name == layout.KubeIPVS || layout.IsOverlay(a.Link.Name):
		case a.Flags&unix.IFA_F_PERMANENT != 0:
			lasting = append(lasting, candidate{link: a.Link, prefix: a.Prefix})
		default:
			dynamic = append(dynamic, candidate{link: a.Link, prefix: a.Prefix, dynamic: true})
		}
	}
	return append(lasting, dynamic...), nil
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

// Choose chooses the uplink of each family. One interface serves both, unless a public address
// says otherwise. Of the groups of preferred addresses, the first that the node has counts.
func (c Settings) Choose(network subnet.Config, preferred [][]netip.Addr, store func() []netip.Addr) (backend.Underlay, error) {
	all, err := listCandidates()
	if err != nil {
		return nil, err
	}
	var had []netip.Addr
	for _, had = range preferred {
		if all.with(had...) != nil {
			break
		}
	}
	chosen, err := c.chooseUplink(all, network.Ranges[0], had, store)
	if err != nil {
		return nil, err
	}
	underlay := backend.Underlay{}
	for _, r := range network.Ranges {
		public := c.PublicIP
		if r.Family() == subnet.IPv6 {
			public = c.PublicIPv6
		}
		own := slices.DeleteFunc(slices.Clone(all), func(a candidate) bool {
			return a.link.Index != chosen.link.Index || subnet.FamilyOf(a.prefix.Addr()) != r.Family()
		})
		var pinned *candidate
		if chosen.exact {
			pinned = own.with(chosen.prefix.Addr())
		}
		a := cmp.Or(pinned, own.with(public), own.with(had...), own.with(chosen.prefix.Addr()), own.first(func(candidate) bool { return true }), all.with(public))
		if a == nil {
			return nil, fmt.Errorf("the network has %s, but the uplink %s has no such address; give it one, or choose another with --iface", r.Family(), chosen.link.Name)
		}
		underlay[r.Family()] = backend.Uplink{
			Name: a.link.Name, Index: a.link.Index, MTU: a.link.MTU, Addr: a.prefix.Addr(), PublicIP: cmp.Or(public, a.prefix.Addr()),
		}
	}
	return underlay, nil
}

// A choice is an uplink. Unless it is exact, only its interface was chosen.
type choice struct {
	*candidate
	exact bool
}

func (c Settings) chooseUplink(all candidates, r subnet.Range, had []netip.Addr, store func() []netip.Addr) (choice, error) {
	if len(c.Interfaces)+len(c.Patterns) > 0 || c.CanReach.IsValid() {
		return c.namedUplink(all)
	}
	// The address in use stays in use, so that a new route does not move a running node.
	if a := cmp.Or(all.with(c.PublicIP), all.with(c.PublicIPv6), all.with(had...)); a != nil {
		return choice{candidate: a}, nil
	}
	// Peers know a node that ran flannel by its default route's address. For any other, the way to
	// the store is the better guess: virtual machines often share the address of a NAT interface.
	if len(had) > 0 || !statefile.Exists(c.SubnetFile) {
		for _, addr := range store() {
			if a := all.toward(addr); a != nil {
				return choice{candidate: a}, nil
			}
		}
	}
	routes, _ := kernel.Dump(func() ([]netlink.Route, error) { return netlink.RouteList(nil, netlink.FAMILY_ALL) })
	for _, route := range routes {
		for _, hop := range append(route.MultiPath, &netlink.NexthopInfo{LinkIndex: route.LinkIndex}) {
			a := all.first(func(a candidate) bool { return a.link.Index == hop.LinkIndex })
			if a != nil && kernel.Prefix(route.Dst) == ipmath.Default(r.Network.Addr()) {
				return choice{candidate: a}, nil
			}
		}
	}
	// A network that is closed to the world has no default route.
	if len(all) > 0 && !slices.ContainsFunc(all, func(a candidate) bool { return a.link.Index != all[0].link.Index }) {
		return choice{candidate: &all[0]}, nil
	}
	return choice{}, errors.New("no interface leads to the store, and none has the default route; name the one that reaches the other nodes with --iface")
}

// namedUplink follows the flags, in flanneld's order.
func (c Settings) namedUplink(all candidates) (choice, error) {
	var tests []func(string) bool
	for _, name := range c.Interfaces {
		tests = append(tests, func(text string) bool {
			addr, err := netip.ParseAddr(name)
			return text == name || err == nil && text == addr.String()
		})
	}
	for _, pattern := range c.Patterns {
		tests = append(tests, pattern.MatchString)
	}
	for _, test := range tests {
		if a := all.first(func(a candidate) bool { return test(a.prefix.Addr().String()) }); a != nil {
			return choice{a, true}, nil
		}
		if a := all.first(func(a candidate) bool { return test(a.link.Name) }); a != nil {
			return choice{a, false}, nil
		}
	}
	if c.CanReach.IsValid() {
		if a := all.toward(c.CanReach); a != nil {
			return choice{a, true}, nil
		}
	}
	var have []string
	for _, a := range all {
		have = append(have, fmt.Sprintf("%s (%s)", a.link.Name, a.prefix.Addr()))
	}
	return choice{}, fmt.Errorf("no interface with an address matches --iface, --iface-regex or --iface-can-reach; this node has %v", have)
}
