package policy

import (
	"fmt"
	"iter"
	"net/netip"
	"slices"

	"twill/svc"
)

// A Group is the addresses that one selector picks. All rules with that selector share it, and it exists only while
// a local pod's program uses it.
type Group struct {
	// Key says what the group holds. It is the same in every run.
	Key string
	// HasPorts says that each member has the number that its pod gives to a port's name.
	HasPorts bool

	pods     *PodSelector
	nodes    *Selector
	portName string
	protocol svc.Protocol

	members map[netip.AddrPort]struct{}
	uses    int
}

// A Member is an address in a group. Its port is 0 unless the group has ports.
type Member struct {
	Group *Group
	netip.AddrPort
}

func podGroup(s *PodSelector) Group { return Group{Key: s.String(), pods: s} }

func nodeGroup(s *Selector) Group { return Group{Key: fmt.Sprintf("nodes with {%s}", s), nodes: s} }

func portGroup(s *PodSelector, named Port) Group {
	return Group{Key: fmt.Sprintf("%s, port %s", s, named), HasPorts: true, pods: s, portName: named.Name, protocol: named.Protocol}
}

// entries returns what a pod that the group picks puts in it for one address.
func (g *Group) entries(addr netip.Addr, pod *Pod) (all []netip.AddrPort) {
	if !g.HasPorts {
		return []netip.AddrPort{netip.AddrPortFrom(addr, 0)}
	}
	for _, number := range pod.numbers(g.portName, g.protocol) {
		all = append(all, netip.AddrPortFrom(addr, number))
	}
	return all
}

// group returns the one that is like a description, and fills it if it is new.
func (c *Compiler) group(like Group) *Group {
	if g := c.groups[like.Key]; g != nil {
		return g
	}
	g := &like
	g.members = map[netip.AddrPort]struct{}{}
	c.groups[g.Key] = g
	if g.nodes != nil {
		c.regroupNodes(g)
		return g
	}
	for addr, pod := range c.picked(g.pods) {
		for _, entry := range g.entries(addr, pod) {
			c.admit(g, entry)
		}
	}
	return g
}

// regroup brings some groups up to date for an address. from is the pod that had it when they last were.
func (c *Compiler) regroup(addr netip.Addr, from *Pod, groups iter.Seq[*Group]) {
	to := c.holder(addr)
	for g := range groups {
		if g.pods == nil {
			continue
		}
		var wanted []netip.AddrPort
		if c.picks(g.pods, to) {
			wanted = g.entries(addr, to)
		}
		// The namespace's labels may have changed since, so only the pod's own can rule it out.
		if from != nil && g.pods.Pods.Matches(&from.Labels) {
			for _, entry := range g.entries(addr, from) {
				if !slices.Contains(wanted, entry) {
					c.expel(g, entry)
				}
			}
		}
		for _, entry := range wanted {
			c.admit(g, entry)
		}
	}
}

func (c *Compiler) regroupNodes(g *Group) {
	wanted := map[netip.AddrPort]bool{}
	for _, node := range c.nodes {
		if !g.nodes.Matches(&node.Labels) {
			continue
		}
		for _, addr := range node.Addrs {
			wanted[netip.AddrPortFrom(addr, 0)] = true
			c.admit(g, netip.AddrPortFrom(addr, 0))
		}
	}
	for entry := range g.members {
		if !wanted[entry] {
			c.expel(g, entry)
		}
	}
}

func (c *Compiler) admit(g *Group, entry netip.AddrPort) {
	if _, has := g.members[entry]; !has {
		g.members[entry] = struct{}{}
		c.delta.Come.Members = append(c.delta.Come.Members, Member{g, entry})
	}
}

func (c *Compiler) expel(g *Group, entry netip.AddrPort) {
	if _, has := g.members[entry]; has {
		delete(g.members, entry)
		c.delta.Gone.Members = append(c.delta.Gone.Members, Member{g, entry})
	}
}

// dissolve ends a group that no program uses.
func (c *Compiler) dissolve(g *Group) {
	for entry := range g.members {
		c.expel(g, entry)
	}
	delete(c.groups, g.Key)
}
