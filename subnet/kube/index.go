package kube

import (
	"maps"
	"net/netip"
	"slices"
)

// An index holds the Nodes so that a change to one needs no look at the others. A node is never changed.
type index struct {
	self   string
	byName map[string]*node
	// claimants holds the other nodes that run flannel or twill, by their first subnet.
	claimants map[netip.Prefix]map[string]*node
	// overlapping holds the other nodes that were given a part of this node's subnets.
	overlapping map[string]*node
	// adopter is the oldest node that keeps flannel's config.
	adopter *node
	// homes counts the nodes' subnets by the range of the usual size around each.
	homes map[netip.Prefix]int
}

func newIndex(self string) *index {
	return &index{
		self:        self,
		byName:      map[string]*node{},
		claimants:   map[netip.Prefix]map[string]*node{},
		overlapping: map[string]*node{},
		homes:       map[netip.Prefix]int{},
	}
}

// set replaces a node, or with nil removes it. It returns the subnets whose holder may have changed.
func (x *index) set(name string, n *node) (keys []netip.Prefix) {
	old := x.byName[name]
	if old != nil {
		keys = x.remove(old)
	}
	if n != nil {
		keys = append(keys, x.add(n)...)
	}
	if name == x.self && (old == nil || n == nil || !slices.Equal(old.subnets, n.subnets)) {
		clear(x.overlapping)
		for _, other := range x.byName {
			x.noteOverlap(other)
		}
	}
	if old != nil && old == x.adopter {
		x.adopter = nil
		if n == nil || n.adopted == "" || old.before(n) {
			for _, other := range x.byName {
				x.noteAdopter(other)
			}
		}
	}
	if n != nil {
		x.noteAdopter(n)
	}
	return keys
}

func (x *index) add(n *node) []netip.Prefix {
	x.byName[n.name] = n
	x.noteOverlap(n)
	for _, s := range n.subnets {
		x.homes[homeOf(s)]++
	}
	if !x.claims(n) {
		return nil
	}
	key := n.subnets[0]
	if x.claimants[key] == nil {
		x.claimants[key] = map[string]*node{}
	}
	x.claimants[key][n.name] = n
	return []netip.Prefix{key}
}

func (x *index) remove(n *node) []netip.Prefix {
	delete(x.byName, n.name)
	delete(x.overlapping, n.name)
	for _, s := range n.subnets {
		home := homeOf(s)
		x.homes[home]--
		if x.homes[home] == 0 {
			delete(x.homes, home)
		}
	}
	if !x.claims(n) {
		return nil
	}
	key := n.subnets[0]
	delete(x.claimants[key], n.name)
	if len(x.claimants[key]) == 0 {
		delete(x.claimants, key)
	}
	return []netip.Prefix{key}
}

func (x *index) claims(n *node) bool {
	return len(n.subnets) > 0 && n.name != x.self && n.notes["kube-subnet-manager"] != ""
}

func (x *index) noteOverlap(n *node) {
	self := x.byName[x.self]
	if self == nil || n == self {
		return
	}
	for _, own := range self.subnets {
		if slices.ContainsFunc(n.subnets, own.Overlaps) {
			x.overlapping[n.name] = n
		}
	}
}

func (x *index) noteAdopter(n *node) {
	if n.adopted != "" && (x.adopter == nil || n.before(x.adopter)) {
		x.adopter = n
	}
}

// A summary is what all the Nodes mean for one of them.
type summary struct {
	self        *node
	overlapping map[string]*node
	// adoptedByAny is flannel's config as the oldest Node keeps it, so that all nodes agree.
	adoptedByAny string
	// guessedRanges holds all the nodes' subnets, with one range for each family.
	guessedRanges []netip.Prefix
}

func (x *index) summarize() summary {
	s := summary{self: x.byName[x.self], overlapping: maps.Clone(x.overlapping), guessedRanges: enclose(x.homes)}
	if x.adopter != nil {
		s.adoptedByAny = x.adopter.adopted
	}
	return s
}

func oldest(nodes map[string]*node) (first *node) {
	for _, n := range nodes {
		if first == nil || n.before(first) {
			first = n
		}
	}
	return first
}

// homeOf returns the range of the usual size around a subnet, and at least twice the subnet's size.
func homeOf(s netip.Prefix) netip.Prefix {
	usual := 56
	if s.Addr().Is4() {
		usual = 16
	}
	return netip.PrefixFrom(s.Addr(), max(0, min(usual, s.Bits()-1))).Masked()
}

// enclose returns, for each family, the smallest range that holds all of some others.
func enclose(homes map[netip.Prefix]int) (ranges []netip.Prefix) {
	for home := range homes {
		i := slices.IndexFunc(ranges, func(p netip.Prefix) bool { return p.Addr().Is4() == home.Addr().Is4() })
		if i < 0 {
			ranges = append(ranges, home)
			continue
		}
		for !ranges[i].Contains(home.Addr()) || ranges[i].Bits() > home.Bits() {
			ranges[i] = netip.PrefixFrom(ranges[i].Addr(), ranges[i].Bits()-1).Masked()
		}
	}
	slices.SortFunc(ranges, netip.Prefix.Compare)
	return ranges
}
