package document

import (
	"cmp"
	"math"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"twill/internal/policy"
	"twill/svc"
)

// NetworkPolicy returns a document's policy and its mistakes. A peer or a port that cannot be understood admits
// nothing. If the pod selector cannot be, the policy isolates every pod of its namespace and admits nothing.
func NetworkPolicy(d *networkingv1.NetworkPolicy) (*policy.Policy, field.ErrorList) {
	var c checker
	meta, spec := d.ObjectMeta, field.NewPath("spec")
	meta.Namespace = cmp.Or(meta.Namespace, policy.DefaultNamespace)
	c.add(apivalidation.ValidateObjectMeta(&meta, true, apivalidation.NameIsDNSSubdomain, field.NewPath("metadata"))...)

	pods, subjectClear := c.selector(spec.Child("podSelector"), &d.Spec.PodSelector)
	listed, typesClear := c.policyTypes(spec.Child("policyTypes"), &d.Spec)
	p := &policy.Policy{
		ID:       policy.ID{Namespace: meta.Namespace, Name: meta.Name},
		Tier:     policy.Namespaced,
		Subject:  policy.PodSelector{Namespace: meta.Namespace, Pods: pods},
		Isolates: listed,
	}
	if !typesClear {
		p.Isolates = [2]bool{true, true}
	}
	add := func(way policy.Direction, i int, peers []networkingv1.NetworkPolicyPeer, ports []networkingv1.NetworkPolicyPort) {
		at, rule := spec.Child(way.String()).Index(i), policy.Rule{Index: i, Action: policy.Accept}
		for i, written := range peers {
			if peer, ok := c.peer(at.Child(peersField[way]).Index(i), written, p.Namespace); ok {
				rule.Peers = append(rule.Peers, peer)
			}
		}
		for i, written := range ports {
			if port, ok := c.port(at.Child("ports").Index(i), written); ok {
				rule.Ports = append(rule.Ports, port)
			}
		}
		// A list that has lost all of its entries must not come to match everything.
		matches := (len(peers) == 0 || len(rule.Peers) > 0) && (len(ports) == 0 || len(rule.Ports) > 0)
		if matches && subjectClear && listed[way] {
			p.Rules[way] = append(p.Rules[way], rule)
		}
	}
	for i, rule := range d.Spec.Ingress {
		add(policy.Ingress, i, rule.From, rule.Ports)
	}
	for i, rule := range d.Spec.Egress {
		add(policy.Egress, i, rule.To, rule.Ports)
	}
	return p, c.mistakes
}

var peersField = [...]string{policy.Ingress: "from", policy.Egress: "to"}

func (c *checker) policyTypes(at *field.Path, spec *networkingv1.NetworkPolicySpec) (listed [2]bool, ok bool) {
	if len(spec.PolicyTypes) == 0 {
		return [2]bool{policy.Ingress: true, policy.Egress: len(spec.Egress) > 0}, true
	}
	if len(spec.PolicyTypes) > len(listed) {
		c.add(field.TooMany(at, len(spec.PolicyTypes), len(listed)))
	}
	ok = true
	for i, name := range spec.PolicyTypes {
		switch name {
		case networkingv1.PolicyTypeIngress:
			listed[policy.Ingress] = true
		case networkingv1.PolicyTypeEgress:
			listed[policy.Egress] = true
		default:
			c.add(field.NotSupported(at.Index(i), name, []string{"Ingress", "Egress"}))
			ok = false
		}
	}
	return listed, ok
}

func (c *checker) peer(at *field.Path, p networkingv1.NetworkPolicyPeer, namespace string) (policy.Peer, bool) {
	selects := p.PodSelector != nil || p.NamespaceSelector != nil
	switch {
	case p.IPBlock != nil && selects:
		c.add(field.Forbidden(at, "a peer with ipBlock may have no selector; make them two peers"))
		return policy.Peer{}, false
	case p.IPBlock != nil:
		block, ok := c.block(at.Child("ipBlock"), p.IPBlock)
		return policy.Peer{Block: block}, ok
	case !selects:
		c.add(field.Required(at, "a peer needs podSelector, namespaceSelector or ipBlock"))
		return policy.Peer{}, false
	}
	pods, podsClear := c.selector(at.Child("podSelector"), p.PodSelector)
	namespaces, namespacesClear := c.selector(at.Child("namespaceSelector"), p.NamespaceSelector)
	selector := &policy.PodSelector{Namespaces: namespaces, Pods: pods}
	if p.NamespaceSelector == nil {
		selector.Namespace = namespace
	}
	return policy.Peer{Pods: selector}, podsClear && namespacesClear
}

func (c *checker) block(at *field.Path, b *networkingv1.IPBlock) (*policy.Block, bool) {
	cidr, ok := c.prefix(at.Child("cidr"), b.CIDR)
	if !ok {
		return nil, false
	}
	block := &policy.Block{CIDR: cidr}
	for i, text := range b.Except {
		at := at.Child("except").Index(i)
		except, valid := c.prefix(at, text)
		if valid && (!cidr.Contains(except.Addr()) || except.Bits() <= cidr.Bits()) {
			c.add(field.Invalid(at, text, "must be a smaller part of "+cidr.String()))
			valid = false
		}
		block.Except, ok = append(block.Except, except), ok && valid
	}
	return block, ok
}

var protocols = map[corev1.Protocol]svc.Protocol{
	corev1.ProtocolTCP:  svc.TCP,
	corev1.ProtocolUDP:  svc.UDP,
	corev1.ProtocolSCTP: svc.SCTP,
}

func (c *checker) port(at *field.Path, p networkingv1.NetworkPolicyPort) (port policy.Port, ok bool) {
	known := true
	if p.Protocol != nil {
		if port.Protocol, known = protocols[*p.Protocol]; !known {
			c.add(field.NotSupported(at.Child("protocol"), *p.Protocol, []string{"TCP", "UDP", "SCTP"}))
		}
	}
	switch {
	case p.EndPort != nil && (p.Port == nil || p.Port.Type != intstr.Int):
		c.add(field.Invalid(at.Child("endPort"), *p.EndPort, "needs a number in port"))
	case p.Port == nil:
		port.Last, ok = math.MaxUint16, true
	case p.Port.Type != intstr.Int:
		port.Name = p.Port.StrVal
		ok = c.check(at.Child("port"), port.Name, validation.IsValidPortName(port.Name))
	default:
		port.First, ok = c.portNumber(at.Child("port"), p.Port.IntVal)
		port.Last = port.First
		if ok && p.EndPort != nil {
			port.Last, ok = c.portNumber(at.Child("endPort"), *p.EndPort)
		}
		if ok && port.Last < port.First {
			c.add(field.Invalid(at.Child("endPort"), *p.EndPort, "must not be less than port"))
			ok = false
		}
	}
	return port, ok && known
}
