// Package review tells people what policies mean for the pods that there are: which they pick and admit, and which
// open connections a change would cut.
package review

import (
	"math"
	"net/netip"
	"slices"

	"twill/internal/policy"
	"twill/internal/policy/document"
	"twill/internal/reconcile/publish"
)

// A Cluster is some policies, with all that they select among.
type Cluster struct {
	compiler *policy.Compiler
}

// New returns one with no policies.
func New(i *policy.Inventory) *Cluster {
	c := &Cluster{policy.NewCompiler(nil)}
	c.compiler.Apply(policy.Change{
		Pods:       publish.Change[policy.ID, *policy.Pod]{Put: i.Pods.All()},
		Namespaces: publish.Change[string, policy.Labels]{Put: i.Namespaces.All()},
		Nodes:      publish.Change[string, *policy.Node]{Put: i.Nodes.All()},
	})
	return c
}

// With adds or replaces policies and namespaces, and returns the cluster.
func (c *Cluster) With(documents []document.Document, namespaces []document.Namespace) *Cluster {
	policies, labels := map[policy.ID]*policy.Policy{}, map[string]policy.Labels{}
	for _, d := range documents {
		policies[d.ID()], _ = d.Policy() // One with a mistake counts as the nodes enforce it.
	}
	for _, n := range namespaces {
		labels[n.Name] = policy.LabelsOf(n.Labels)
	}
	c.compiler.Apply(policy.Change{
		Policies:   publish.Change[policy.ID, *policy.Policy]{Put: policies},
		Namespaces: publish.Change[string, policy.Labels]{Put: labels},
	})
	return c
}

// A Pod is one as people see it.
type Pod struct {
	Namespace string       `json:"namespace"`
	Name      string       `json:"name"`
	Addrs     []netip.Addr `json:"addresses"`
}

func (p Pod) String() string { return p.Namespace + "/" + p.Name }

// A Rule is one of a policy's, in words, with the pods that its selectors and blocks match.
type Rule struct {
	Direction string `json:"direction"`
	Index     int    `json:"index"`
	Name      string `json:"name,omitempty"`
	Action    string `json:"action"`
	// Peers and Ports match all if they are empty.
	Peers []string `json:"peers"`
	Ports []string `json:"ports"`
	Pods  []Pod    `json:"pods"`
}

// Picks returns the pods that a policy is for, by name.
func (c *Cluster) Picks(p *policy.Policy) []Pod { return podsOf(c.compiler.Select(&p.Subject)) }

func podsOf(pods []*policy.Pod) []Pod {
	shown := make([]Pod, len(pods))
	for i, pod := range pods {
		shown[i] = Pod{Namespace: pod.Namespace, Name: pod.Name, Addrs: pod.Addrs}
	}
	return shown
}

// Rules returns a policy's, ingress first.
func (c *Cluster) Rules(p *policy.Policy) []Rule {
	rules, everyPod := []Rule{}, c.compiler.Select(new(policy.PodSelector))
	for _, way := range policy.Directions {
		for _, r := range p.Rules[way] {
			rule := Rule{Direction: way.String(), Index: r.Index, Name: r.Name, Action: r.Action.String(), Peers: []string{}, Ports: []string{}}
			for _, peer := range r.Peers {
				rule.Peers = append(rule.Peers, peerText(peer))
			}
			for _, port := range r.Ports {
				rule.Ports = append(rule.Ports, portText(port))
			}
			matches := func(addr netip.Addr) bool { return c.compiler.HasPeer(r, addr) }
			rule.Pods = podsOf(slices.DeleteFunc(slices.Clone(everyPod), func(pod *policy.Pod) bool {
				return !slices.ContainsFunc(pod.Addrs, matches)
			}))
			rules = append(rules, rule)
		}
	}
	return rules
}

// Describe puts a selector in words.
func Describe(s policy.PodSelector) string {
	pods := "all pods"
	if len(s.Pods) > 0 {
		pods = "pods with " + s.Pods.String()
	}
	switch {
	case s.Namespace != "":
		return pods + " in " + s.Namespace
	case len(s.Namespaces) > 0:
		return pods + " in namespaces with " + s.Namespaces.String()
	}
	return pods + " in all namespaces"
}

func peerText(p policy.Peer) string {
	switch {
	case p.Pods != nil:
		return Describe(*p.Pods)
	case p.Nodes != nil && len(*p.Nodes) == 0:
		return "all nodes"
	case p.Nodes != nil:
		return "nodes with " + p.Nodes.String()
	}
	text, word := p.Block.CIDR.String(), " except "
	for _, except := range p.Block.Except {
		text, word = text+word+except.String(), " and "
	}
	return text
}

func portText(p policy.Port) string {
	if p.First == 0 && p.Last == math.MaxUint16 {
		return "all of " + p.Protocol.String()
	}
	return p.String()
}
