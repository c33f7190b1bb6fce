package policy

import (
	"cmp"
	"iter"
	"maps"
	"slices"

	"go4.org/netipx"

	"twill/svc"
)

// A Program is all that a node must enforce for one of its pods. No one changes one that has been handed on.
type Program struct {
	// Key is the pod's in Change.Local.
	Key string
	Pod *Pod
	// Stages holds each direction's, in order. A connection that none of them decides is allowed, so a direction
	// with none is open.
	Stages [2][]Stage
}

// A Stage is the steps of one tier. The first step that matches counts.
type Stage struct {
	Steps []Step
	// Isolates says that what no step matches is denied. Otherwise it goes on to the next stage.
	Isolates bool
}

// A Step is a part of a rule that takes no more than one look-up of each kind. It matches if all of its fields that
// are set do.
type Step struct {
	Action Action
	// Group must hold the address at the other end. If it has ports, it must hold the server's port with that.
	Group *Group
	// Addrs must hold the address at the other end. They are sorted, and do not touch.
	Addrs []netipx.IPRange
	// Protocol counts only if the step has ports, in Ports or in its group.
	Protocol svc.Protocol
	// Ports must hold the server's. They are sorted, and do not touch.
	Ports []PortRange
}

// HasPorts reports whether the step is for one protocol.
func (s Step) HasPorts() bool { return len(s.Ports) > 0 || s.Group != nil && s.Group.HasPorts }

// A PortRange includes both ends.
type PortRange struct{ First, Last uint16 }

// Open reports whether no policy has a say in a direction.
func (p *Program) Open(d Direction) bool { return len(p.Stages[d]) == 0 }

// groups yields each group as often as it is used. A nil Program has none.
func (p *Program) groups() iter.Seq[*Group] {
	return func(yield func(*Group) bool) {
		if p == nil {
			return
		}
		for _, stage := range slices.Concat(p.Stages[:]...) {
			for _, step := range stage.Steps {
				if step.Group != nil && !yield(step.Group) {
					return
				}
			}
		}
	}
}

// compare gives the order in which policies are asked.
func compare(a, b *Policy) int {
	return cmp.Or(cmp.Compare(a.Tier, b.Tier), cmp.Compare(a.Priority, b.Priority), a.Compare(b.ID))
}

// stages compiles the policies that pick a pod, which are in order.
func (c *Compiler) stages(pod *Pod, policies []*Policy, d Direction) (all []Stage) {
	for tier := Admin; tier <= Baseline; tier++ {
		var stage Stage
		for _, p := range policies {
			if p.Tier != tier || !p.countsFor(d) {
				continue
			}
			stage.Isolates = stage.Isolates || p.Isolates[d]
			for _, rule := range p.Rules[d] {
				stage.Steps = append(stage.Steps, c.steps(pod, rule, d)...)
			}
		}
		if stage.Isolates {
			return append(all, stage)
		}
		if len(stage.Steps) > 0 {
			all = append(all, stage)
		}
	}
	return all
}

// steps returns one for each pair of a kind of peer and a kind of port in a rule.
func (c *Compiler) steps(pod *Pod, rule Rule, d Direction) (all []Step) {
	numbered, named := resolve(rule.Ports, pod, d)
	var ports []Step
	if len(rule.Ports) == 0 {
		ports = []Step{{}}
	}
	for _, protocol := range slices.Sorted(maps.Keys(protocolsOf(numbered))) {
		ports = append(ports, Step{Protocol: protocol, Ports: rangesOf(numbered, protocol)})
	}

	// add takes the peer as a group or as addresses, and servers as the pods that can be among them.
	add := func(group *Group, addrs []netipx.IPRange, servers *PodSelector) {
		for _, step := range ports {
			step.Action, step.Addrs = rule.Action, addrs
			if group != nil {
				step.Group = c.group(*group)
			}
			all = append(all, step)
		}
		for _, port := range named {
			if servers != nil {
				all = append(all, Step{Action: rule.Action, Group: c.group(portGroup(servers, port)), Addrs: addrs, Protocol: port.Protocol})
			}
		}
	}
	if len(rule.Peers) == 0 {
		add(nil, nil, new(PodSelector))
	}
	for _, peer := range rule.Peers {
		switch {
		case peer.Pods != nil:
			add(new(podGroup(peer.Pods)), nil, peer.Pods)
		case peer.Nodes != nil:
			add(new(nodeGroup(peer.Nodes)), nil, nil)
		}
	}
	if addrs := addrsOf(rule.Peers); len(addrs) > 0 {
		add(nil, addrs, new(PodSelector))
	}
	return all
}

// resolve gives numbers to the named ports of an ingress rule, where the pod itself is the server.
func resolve(ports []Port, pod *Pod, d Direction) (numbered, named []Port) {
	for _, port := range ports {
		switch {
		case port.Name == "":
			numbered = append(numbered, port)
		case d == Egress:
			named = append(named, port)
		default:
			for _, number := range pod.numbers(port.Name, port.Protocol) {
				numbered = append(numbered, Port{Protocol: port.Protocol, First: number, Last: number})
			}
		}
	}
	return numbered, named
}

func protocolsOf(ports []Port) map[svc.Protocol]bool {
	protocols := map[svc.Protocol]bool{}
	for _, port := range ports {
		protocols[port.Protocol] = true
	}
	return protocols
}

// rangesOf merges the ports of one protocol.
func rangesOf(ports []Port, protocol svc.Protocol) (merged []PortRange) {
	byFirst := func(a, b Port) int { return cmp.Compare(a.First, b.First) }
	for _, port := range slices.SortedFunc(slices.Values(ports), byFirst) {
		switch last := len(merged) - 1; {
		case port.Protocol != protocol:
		case last >= 0 && int(port.First) <= int(merged[last].Last)+1:
			merged[last].Last = max(merged[last].Last, port.Last)
		default:
			merged = append(merged, PortRange{port.First, port.Last})
		}
	}
	return merged
}

// addrsOf merges the blocks among some peers. An exception narrows only its own block.
func addrsOf(peers []Peer) []netipx.IPRange {
	var all netipx.IPSetBuilder
	for _, peer := range peers {
		if peer.Block == nil {
			continue
		}
		var one netipx.IPSetBuilder
		one.AddPrefix(peer.Block.CIDR)
		for _, except := range peer.Block.Except {
			one.RemovePrefix(except)
		}
		block, _ := one.IPSet() // It fails only for a prefix that is not valid.
		all.AddSet(block)
	}
	merged, _ := all.IPSet()
	return merged.Ranges()
}
