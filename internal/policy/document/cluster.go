package document

import (
	"slices"
	"unicode/utf8"

	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"sigs.k8s.io/network-policy-api/apis/v1alpha2"

	"twill/internal/policy"
	"twill/svc"
)

// The limits of the CRD.
const (
	maxPriority = 1000
	maxItems    = 25
	maxRuleName = 100
)

var (
	tiers   = map[v1alpha2.Tier]policy.Tier{v1alpha2.AdminTier: policy.Admin, v1alpha2.BaselineTier: policy.Baseline}
	actions = map[v1alpha2.ClusterNetworkPolicyRuleAction]policy.Action{
		v1alpha2.ClusterNetworkPolicyRuleActionAccept: policy.Accept,
		v1alpha2.ClusterNetworkPolicyRuleActionDeny:   policy.Deny,
		v1alpha2.ClusterNetworkPolicyRuleActionPass:   policy.Pass,
	}
)

// ClusterNetworkPolicy returns a document's policy and its mistakes.
//
// An Accept rule that cannot be understood matches nothing. Any other denies: everything if a peer is unknown, and
// its peers on every port if a protocol is. A tier, priority or subject that cannot be understood is taken for Admin,
// 0 and every pod, and then no rule accepts or passes.
func ClusterNetworkPolicy(d *v1alpha2.ClusterNetworkPolicy) (*policy.Policy, field.ErrorList) {
	var c checker
	c.add(apivalidation.ValidateObjectMeta(&d.ObjectMeta, false, apivalidation.NameIsDNSSubdomain, field.NewPath("metadata"))...)
	spec, p := field.NewPath("spec"), &policy.Policy{ID: policy.ID{Name: d.Name}}
	placeClear := c.place(spec, &d.Spec, p)

	var rules [2][]clusterRule
	for _, r := range d.Spec.Ingress {
		rule := clusterRule{name: r.Name, action: r.Action, protocols: r.Protocols}
		for _, peer := range r.From {
			rule.peers = append(rule.peers, clusterPeer{Namespaces: peer.Namespaces, Pods: peer.Pods})
		}
		rules[policy.Ingress] = append(rules[policy.Ingress], rule)
	}
	for _, r := range d.Spec.Egress {
		rules[policy.Egress] = append(rules[policy.Egress], clusterRule{r.Name, r.Action, r.To, r.Protocols})
	}
	for _, way := range policy.Directions {
		at := spec.Child(way.String())
		c.atMost(at, len(rules[way]))
		for i, written := range rules[way] {
			rule, ok := c.clusterRule(at.Index(i), way, written)
			rule.Index = i
			if !ok || !placeClear {
				if rule.Action == policy.Accept {
					continue
				}
				rule.Action = policy.Deny
			}
			p.Rules[way] = append(p.Rules[way], rule)
		}
	}
	return p, c.mistakes
}

// A clusterRule is one of either direction. An egress peer has all the fields of an ingress peer.
type (
	clusterRule struct {
		name      string
		action    v1alpha2.ClusterNetworkPolicyRuleAction
		peers     []clusterPeer
		protocols []v1alpha2.ClusterNetworkPolicyProtocol
	}
	clusterPeer = v1alpha2.ClusterNetworkPolicyEgressPeer
)

// place sets a policy's tier, priority and subject.
func (c *checker) place(at *field.Path, spec *v1alpha2.ClusterNetworkPolicySpec, p *policy.Policy) (ok bool) {
	if p.Tier, ok = tiers[spec.Tier]; !ok {
		c.add(field.NotSupported(at.Child("tier"), spec.Tier, []string{"Admin", "Baseline"}))
	}
	if p.Priority = spec.Priority; p.Priority < 0 || p.Priority > maxPriority {
		c.add(field.Invalid(at.Child("priority"), p.Priority, "must be between 0 and 1000, inclusive"))
		p.Priority, ok = 0, false
	}
	at, subject := at.Child("subject"), spec.Subject
	if !c.oneOf(at, "namespaces and pods", subject.Namespaces != nil, subject.Pods != nil) {
		return false
	}
	selector, selectorClear := c.clusterPods(at, subject.Namespaces, subject.Pods)
	p.Subject = *selector
	return ok && selectorClear
}

// clusterRule leaves a list empty, to match everything, if any of its entries is unclear.
func (c *checker) clusterRule(at *field.Path, way policy.Direction, r clusterRule) (policy.Rule, bool) {
	if utf8.RuneCountInString(r.name) > maxRuleName {
		c.add(field.TooLong(at.Child("name"), r.name, maxRuleName))
	}
	action, known := actions[r.action]
	if !known {
		c.add(field.NotSupported(at.Child("action"), r.action, []string{"Accept", "Deny", "Pass"}))
		action = policy.Deny
	}
	rule := policy.Rule{Name: r.name, Action: action}
	peers, peersClear := list(c, at.Child(peersField[way]), r.peers, func(at *field.Path, p clusterPeer) ([]policy.Peer, bool) {
		return c.clusterPeer(at, way, p)
	})
	ports, portsClear := []policy.Port(nil), true
	if r.protocols != nil {
		ports, portsClear = list(c, at.Child("protocols"), r.protocols, c.clusterProtocol)
	}
	if slices.ContainsFunc(ports, func(p policy.Port) bool { return p.Name != "" }) &&
		slices.ContainsFunc(peers, func(p policy.Peer) bool { return p.Pods == nil }) {
		c.add(field.Forbidden(at.Child("protocols"), "networks and nodes have no named ports; give the port's number"))
	}
	if peersClear {
		rule.Peers, rule.Ports = peers, ports
	}
	return rule, known && peersClear && portsClear
}

// list reads one that must have 1 to 25 entries. It returns nothing if any is unclear.
func list[W, T any](c *checker, at *field.Path, written []W, read func(*field.Path, W) ([]T, bool)) (all []T, ok bool) {
	if ok = len(written) > 0; !ok {
		c.add(field.Required(at, "needs at least one entry"))
	}
	c.atMost(at, len(written))
	for i, entry := range written {
		some, entryClear := read(at.Index(i), entry)
		all, ok = append(all, some...), ok && entryClear
	}
	if !ok {
		return nil, false
	}
	return all, true
}

func (c *checker) atMost(at *field.Path, entries int) {
	if entries > maxItems {
		c.add(field.TooMany(at, entries, maxItems))
	}
}

func (c *checker) oneOf(at *field.Path, names string, set ...bool) bool {
	first := slices.Index(set, true)
	switch {
	case first < 0:
		c.add(field.Required(at, "needs one of "+names+"; twill knows no other"))
	case slices.Contains(set[first+1:], true):
		c.add(field.Forbidden(at, "may have only one of "+names))
	default:
		return true
	}
	return false
}

func (c *checker) clusterPeer(at *field.Path, way policy.Direction, p clusterPeer) ([]policy.Peer, bool) {
	if p.DomainNames != nil {
		c.add(field.Forbidden(at.Child("domainNames"), "twill does not match by domain name; give networks instead"))
		return nil, false
	}
	names := [...]string{policy.Ingress: "namespaces and pods", policy.Egress: "namespaces, pods, nodes and networks"}
	switch {
	case !c.oneOf(at, names[way], p.Namespaces != nil, p.Pods != nil, p.Nodes != nil, p.Networks != nil):
		return nil, false
	case p.Nodes != nil:
		nodes, ok := c.selector(at.Child("nodes"), p.Nodes)
		return []policy.Peer{{Nodes: &nodes}}, ok
	case p.Networks != nil:
		seen := map[v1alpha2.CIDR]bool{}
		return list(c, at.Child("networks"), p.Networks, func(at *field.Path, text v1alpha2.CIDR) ([]policy.Peer, bool) {
			if seen[text] {
				c.add(field.Duplicate(at, text))
			}
			seen[text] = true
			cidr, ok := c.prefix(at, string(text))
			return []policy.Peer{{Block: &policy.Block{CIDR: cidr}}}, ok
		})
	}
	pods, ok := c.clusterPods(at, p.Namespaces, p.Pods)
	return []policy.Peer{{Pods: pods}}, ok
}

// clusterPods reads whichever of the two is set. A selector that is unclear picks all.
func (c *checker) clusterPods(at *field.Path, namespaces *metav1.LabelSelector, pods *v1alpha2.NamespacedPod) (*policy.PodSelector, bool) {
	if pods == nil {
		selector, ok := c.selector(at.Child("namespaces"), namespaces)
		return &policy.PodSelector{Namespaces: selector}, ok
	}
	outer, outerClear := c.selector(at.Child("pods", "namespaceSelector"), &pods.NamespaceSelector)
	inner, innerClear := c.selector(at.Child("pods", "podSelector"), &pods.PodSelector)
	return &policy.PodSelector{Namespaces: outer, Pods: inner}, outerClear && innerClear
}

func (c *checker) clusterProtocol(at *field.Path, p v1alpha2.ClusterNetworkPolicyProtocol) ([]policy.Port, bool) {
	name := p.DestinationNamedPort
	switch {
	case !c.oneOf(at, "tcp, udp, sctp and destinationNamedPort", p.TCP != nil, p.UDP != nil, p.SCTP != nil, name != ""):
		return nil, false
	case p.TCP != nil:
		return c.clusterPort(at.Child("tcp", "destinationPort"), svc.TCP, p.TCP.DestinationPort)
	case p.UDP != nil:
		return c.clusterPort(at.Child("udp", "destinationPort"), svc.UDP, p.UDP.DestinationPort)
	case p.SCTP != nil:
		return c.clusterPort(at.Child("sctp", "destinationPort"), svc.SCTP, p.SCTP.DestinationPort)
	}
	return []policy.Port{{Protocol: svc.TCP, Name: name}, {Protocol: svc.UDP, Name: name}, {Protocol: svc.SCTP, Name: name}}, true
}

func (c *checker) clusterPort(at *field.Path, protocol svc.Protocol, p *v1alpha2.Port) ([]policy.Port, bool) {
	if !c.oneOf(at, "number and range", p != nil && p.Number != 0, p != nil && p.Range != nil) {
		return nil, false
	}
	if p.Range == nil {
		number, ok := c.portNumber(at.Child("number"), p.Number)
		return []policy.Port{{Protocol: protocol, First: number, Last: number}}, ok
	}
	first, firstClear := c.portNumber(at.Child("range", "start"), p.Range.Start)
	last, lastClear := c.portNumber(at.Child("range", "end"), p.Range.End)
	ok := firstClear && lastClear
	if ok && last <= first {
		c.add(field.Invalid(at.Child("range", "end"), p.Range.End, "must be greater than start"))
		ok = false
	}
	return []policy.Port{{Protocol: protocol, First: first, Last: last}}, ok
}
