package policy

import (
	"maps"
	"net/netip"
	"slices"

	"twill/svc"
)

// A Connection is as policy sees it: after a service's or a host port's translation, and before any masquerade.
type Connection struct {
	Client, Server netip.Addr
	// Port is the server's. Portless stands for ICMP and all other protocols, and makes both count for nothing.
	Protocol svc.Protocol
	Port     uint16
	Portless bool
	// FromOwnNode says that the client is the node that the server runs on, which no policy can keep out.
	FromOwnNode bool
}

// A Verdict holds the decision of each direction: Egress is the client's, and Ingress the server's.
type Verdict [2]Decision

// Allowed reports whether both ends allow the connection.
func (v Verdict) Allowed() bool { return !v[Egress].Denied && !v[Ingress].Denied }

// A Decision is one end's. With no rule and no isolation, no policy has decided, and the connection is allowed.
type Decision struct {
	// Pod is nil if this end is none.
	Pod    *Pod
	Denied bool
	// Rule is the one that decided, in Policy.
	Policy *Policy
	Rule   *Rule
	// IsolatedBy holds the policies that isolate the pod, if no rule of theirs has admitted the connection.
	IsolatedBy []*Policy
}

// Judge says what the nodes at both ends make of a connection, wherever its pods run.
func (c *Compiler) Judge(conn Connection) (v Verdict) {
	client, server := c.holder(conn.Client), c.holder(conn.Server)
	if conn.FromOwnNode {
		return Verdict{Ingress: {Pod: server}}
	}
	matches := func(other netip.Addr) func(Rule) bool {
		return func(r Rule) bool { return c.HasPeer(r, other) && hasPort(r, conn, server) }
	}
	return Verdict{Egress: c.decide(client, Egress, matches(conn.Server)), Ingress: c.decide(server, Ingress, matches(conn.Client))}
}

func (c *Compiler) decide(pod *Pod, d Direction, matches func(Rule) bool) Decision {
	policies := c.PoliciesOf(pod)
	for tier := Admin; tier <= Baseline; tier++ {
		var isolators []*Policy
		for _, p := range policies {
			if p.Tier != tier || !p.countsFor(d) {
				continue
			}
			if p.Isolates[d] {
				isolators = append(isolators, p)
			}
			i := slices.IndexFunc(p.Rules[d], matches)
			if i < 0 {
				continue
			}
			rule := &p.Rules[d][i]
			if rule.Action == Pass && tier != Baseline {
				break
			}
			return Decision{Pod: pod, Denied: rule.Action == Deny, Policy: p, Rule: rule}
		}
		if len(isolators) > 0 {
			return Decision{Pod: pod, Denied: true, IsolatedBy: isolators}
		}
	}
	return Decision{Pod: pod}
}

// HasPeer reports whether an address is among the peers of a rule.
func (c *Compiler) HasPeer(r Rule, addr netip.Addr) bool {
	return len(r.Peers) == 0 || slices.ContainsFunc(r.Peers, func(peer Peer) bool {
		switch {
		case peer.Pods != nil:
			return c.picks(peer.Pods, c.holder(addr))
		case peer.Nodes != nil:
			for _, node := range c.nodes {
				if slices.Contains(node.Addrs, addr) && peer.Nodes.Matches(&node.Labels) {
					return true
				}
			}
			return false
		}
		contains := func(p netip.Prefix) bool { return p.Contains(addr) }
		return contains(peer.Block.CIDR) && !slices.ContainsFunc(peer.Block.Except, contains)
	})
}

func hasPort(r Rule, conn Connection, server *Pod) bool {
	return len(r.Ports) == 0 || slices.ContainsFunc(r.Ports, func(port Port) bool {
		switch {
		case conn.Portless || port.Protocol != conn.Protocol:
			return false
		case port.Name != "":
			return server != nil && slices.Contains(server.numbers(port.Name, port.Protocol), conn.Port)
		}
		return port.First <= conn.Port && conn.Port <= port.Last
	})
}

// PodAt returns the pod that has an address, or nil.
func (c *Compiler) PodAt(addr netip.Addr) *Pod { return c.holder(addr) }

// PoliciesOf returns those that pick a pod, in the order in which they are asked.
func (c *Compiler) PoliciesOf(pod *Pod) []*Policy {
	return slices.SortedFunc(maps.Values(c.policiesOf(pod)), compare)
}

// Select returns the pods with an address that a selector picks, in the order of their names.
func (c *Compiler) Select(s *PodSelector) []*Pod {
	found := map[*Pod]bool{}
	for _, pod := range c.picked(s) {
		found[pod] = true
	}
	return slices.SortedFunc(maps.Keys(found), func(a, b *Pod) int {
		if order := a.Compare(b.ID); order != 0 {
			return order
		}
		return a.Addrs[0].Compare(b.Addrs[0])
	})
}
