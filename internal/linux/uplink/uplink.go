// Package uplink chooses the interface and the address by which a node reaches the others.
package uplink

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"

	"twill/backend"
	"twill/internal/linux/kernel"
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

// Choose is the one place where the node's address and MTU are decided. It returns the uplink of each family.
// One interface serves both, unless a public address
// says otherwise. Of the groups of preferred addresses, the first that the node has counts.
func (c Settings) Choose(network subnet.Config, preferred [][]netip.Addr, store []netip.Addr) (backend.Underlay, error) {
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
		a := cmp.Or(pinned, own.with(public), own.with(had...), all.towardAmong(store, own), own.with(chosen.prefix.Addr()),
			own.first(func(candidate) bool { return true }), all.with(public))
		if a == nil {
			return nil, fmt.Errorf("the network has %s, but the uplink %s has no such address; give it one, or choose another with --iface", r.Family(), chosen.link.Name)
		}
		link, mtu := a.egress(store)
		underlay[r.Family()] = backend.Uplink{
			Name:     link.Name,
			Index:    link.Index,
			MTU:      mtu,
			Addr:     a.prefix.Addr(),
			PublicIP: cmp.Or(public, a.prefix.Addr()),
		}
	}
	return underlay, nil
}

// A choice is an uplink. Unless it is exact, only its interface was chosen.
type choice struct {
	*candidate
	exact bool
}

func (c Settings) chooseUplink(all candidates, r subnet.Range, had []netip.Addr, store []netip.Addr) (choice, error) {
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
		for _, addr := range store {
			if a := all.toward(addr); a != nil && a.prefix.Addr() == addr {
				// The store is on this machine, perhaps at a floating address. It still names the link.
				return choice{candidate: all.first(func(other candidate) bool {
					return other.link.Index == a.link.Index && other.prefix.Addr().Is4() == addr.Is4()
				})}, nil
			} else if a != nil {
				return choice{candidate: a}, nil
			}
		}
	}
	for _, route := range defaultRoutes(r.Network.Addr()) {
		onLink := func(a candidate) bool { return a.link.Index == firstLink(route) }
		if a := cmp.Or(all.with(kernel.Addr(route.Src)), all.first(onLink)); a != nil {
			return choice{candidate: a}, nil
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
