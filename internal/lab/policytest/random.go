package policytest

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"sigs.k8s.io/network-policy-api/apis/v1alpha2"

	"twill/internal/policy"
	"twill/internal/policy/document"
	"twill/svc"
)

// Everything is drawn from few values, so that selectors and ports often match.
var (
	// Namespaces holds those that pods and policies are in.
	Namespaces = []string{"x", "y"}
	// Ports holds those that rules name. A range may reach one further.
	Ports = []uint16{80, 81}

	keys, values = []string{"app", "tier"}, []string{"a", "b"}
	portNames    = []string{"web", "dns"}
)

// Dice makes random documents.
type Dice struct {
	*rand.Rand
	// Addrs holds those that blocks are drawn around, and Nodes the names that node selectors use.
	Addrs []netip.Addr
	Nodes []string
}

// NewDice returns some that depend only on a seed.
func NewDice(seed uint64) *Dice { return &Dice{Rand: rand.New(rand.NewPCG(seed, 0))} }

// One returns any of some.
func One[T any](d *Dice, all []T) T { return all[d.IntN(len(all))] }

func some[T any](d *Dice, least, most int, draw func() T) (all []T) {
	for range least + d.IntN(most-least+1) {
		all = append(all, draw())
	}
	return all
}

// Labels returns those of a pod or a namespace.
func (d *Dice) Labels() map[string]string {
	labels := map[string]string{}
	for _, key := range keys {
		if d.IntN(4) > 0 {
			labels[key] = One(d, values)
		}
	}
	return labels
}

// NamedPorts returns a pod's, each with another name.
func (d *Dice) NamedPorts() (all []policy.NamedPort) {
	for _, name := range portNames {
		if d.IntN(3) > 0 {
			all = append(all, policy.NamedPort{Name: name, Protocol: One(d, []svc.Protocol{svc.TCP, svc.UDP}), Number: One(d, Ports)})
		}
	}
	return all
}

// Policy returns one of either kind, whose name ends in a number.
func (d *Dice) Policy(number int) document.Document {
	name := fmt.Sprint("p", number)
	if d.IntN(2) == 0 {
		return document.Document{Name: name, ClusterNetworkPolicy: d.clusterPolicy()}
	}
	return document.Document{Namespace: One(d, Namespaces), Name: name, NetworkPolicy: d.networkPolicy()}
}

func (d *Dice) selector() *metav1.LabelSelector {
	s := new(metav1.LabelSelector)
	if d.IntN(3) == 0 {
		s.MatchLabels = map[string]string{One(d, keys): One(d, values)}
	}
	s.MatchExpressions = some(d, 0, 1, func() metav1.LabelSelectorRequirement {
		e := metav1.LabelSelectorRequirement{Key: One(d, keys), Operator: One(d, []metav1.LabelSelectorOperator{"In", "NotIn", "Exists", "DoesNotExist"})}
		if e.Operator == "In" || e.Operator == "NotIn" {
			e.Values = some(d, 1, 2, func() string { return One(d, values) })
		}
		return e
	})
	return s
}

func (d *Dice) namespaceSelector() *metav1.LabelSelector {
	if d.IntN(3) == 0 {
		return &metav1.LabelSelector{MatchLabels: map[string]string{policy.NameLabel: One(d, Namespaces)}}
	}
	return d.selector()
}

func (d *Dice) prefix() netip.Prefix {
	addr := One(d, d.Addrs)
	return netip.PrefixFrom(addr, addr.BitLen()-One(d, []int{0, 1, 8, 16, addr.BitLen()})).Masked()
}

func (d *Dice) networkPolicy() *networkingv1.NetworkPolicySpec {
	peers := func() []networkingv1.NetworkPolicyPeer { return some(d, 0, 3, d.peer) }
	ports := func() []networkingv1.NetworkPolicyPort { return some(d, 0, 3, d.port) }
	return &networkingv1.NetworkPolicySpec{
		PodSelector: *d.selector(),
		PolicyTypes: One(d, [][]networkingv1.PolicyType{nil, {"Ingress"}, {"Egress"}, {"Ingress", "Egress"}}),
		Ingress: some(d, 0, 2, func() networkingv1.NetworkPolicyIngressRule {
			return networkingv1.NetworkPolicyIngressRule{From: peers(), Ports: ports()}
		}),
		Egress: some(d, 0, 2, func() networkingv1.NetworkPolicyEgressRule {
			return networkingv1.NetworkPolicyEgressRule{To: peers(), Ports: ports()}
		}),
	}
}

func (d *Dice) peer() (p networkingv1.NetworkPolicyPeer) {
	switch d.IntN(4) {
	case 0:
		p.PodSelector = d.selector()
	case 1:
		p.NamespaceSelector = d.namespaceSelector()
	case 2:
		p.PodSelector, p.NamespaceSelector = d.selector(), d.namespaceSelector()
	default:
		block := d.prefix()
		p.IPBlock = &networkingv1.IPBlock{CIDR: block.String()}
		for range 4 {
			if except := d.prefix(); except.Bits() > block.Bits() && block.Contains(except.Addr()) {
				p.IPBlock.Except = append(p.IPBlock.Except, except.String())
			}
		}
	}
	return p
}

func (d *Dice) port() (p networkingv1.NetworkPolicyPort) {
	p.Protocol = One(d, []*corev1.Protocol{nil, new(corev1.ProtocolTCP), new(corev1.ProtocolUDP), new(corev1.ProtocolUDP), new(corev1.ProtocolSCTP)})
	switch number := int32(One(d, Ports)); d.IntN(6) {
	case 0:
	case 1, 2:
		p.Port = new(intstr.FromString(One(d, portNames)))
	case 3:
		p.Port, p.EndPort = new(intstr.FromInt32(number)), new(number+1)
	case 4:
		p.Port = new(intstr.FromInt32(number + 2))
	default:
		p.Port = new(intstr.FromInt32(number))
	}
	return p
}

func (d *Dice) clusterPolicy() *v1alpha2.ClusterNetworkPolicySpec {
	action := func() v1alpha2.ClusterNetworkPolicyRuleAction {
		return One(d, []v1alpha2.ClusterNetworkPolicyRuleAction{"Accept", "Deny", "Pass"})
	}
	return &v1alpha2.ClusterNetworkPolicySpec{
		Tier:     One(d, []v1alpha2.Tier{v1alpha2.AdminTier, v1alpha2.BaselineTier}),
		Priority: d.Int32N(3),
		Subject:  v1alpha2.ClusterNetworkPolicySubject(d.pods()),
		Ingress: some(d, 0, 3, func() v1alpha2.ClusterNetworkPolicyIngressRule {
			return v1alpha2.ClusterNetworkPolicyIngressRule{Action: action(), From: some(d, 1, 2, d.pods), Protocols: some(d, 0, 2, d.protocol)}
		}),
		Egress: some(d, 0, 3, func() v1alpha2.ClusterNetworkPolicyEgressRule {
			r := v1alpha2.ClusterNetworkPolicyEgressRule{Action: action(), To: some(d, 1, 2, d.server)}
			onlyPods := !slices.ContainsFunc(r.To, func(p v1alpha2.ClusterNetworkPolicyEgressPeer) bool { return p.Nodes != nil || p.Networks != nil })
			// The API has named ports only with pods.
			r.Protocols = slices.DeleteFunc(some(d, 0, 2, d.protocol), func(p v1alpha2.ClusterNetworkPolicyProtocol) bool {
				return p.DestinationNamedPort != "" && !onlyPods
			})
			if len(r.Protocols) == 0 {
				r.Protocols = nil
			}
			return r
		}),
	}
}

func (d *Dice) pods() v1alpha2.ClusterNetworkPolicyIngressPeer {
	if d.IntN(2) == 0 {
		return v1alpha2.ClusterNetworkPolicyIngressPeer{Namespaces: d.namespaceSelector()}
	}
	return v1alpha2.ClusterNetworkPolicyIngressPeer{Pods: &v1alpha2.NamespacedPod{NamespaceSelector: *d.namespaceSelector(), PodSelector: *d.selector()}}
}

func (d *Dice) server() (p v1alpha2.ClusterNetworkPolicyEgressPeer) {
	switch d.IntN(5) {
	case 0:
		p.Networks = []v1alpha2.CIDR{v1alpha2.CIDR(d.prefix().String())}
	case 1:
		p.Nodes = &metav1.LabelSelector{MatchLabels: One(d, []map[string]string{nil, {corev1.LabelHostname: One(d, d.Nodes)}})}
	default:
		pods := d.pods()
		p.Namespaces, p.Pods = pods.Namespaces, pods.Pods
	}
	return p
}

func (d *Dice) protocol() (p v1alpha2.ClusterNetworkPolicyProtocol) {
	number := int32(One(d, Ports))
	port := One(d, []*v1alpha2.Port{{Number: number}, {Range: &v1alpha2.PortRange{Start: number, End: number + 1}}})
	switch d.IntN(6) {
	case 0, 1:
		p.TCP = &v1alpha2.ClusterNetworkPolicyProtocolTCP{DestinationPort: port}
	case 2, 3:
		p.UDP = &v1alpha2.ClusterNetworkPolicyProtocolUDP{DestinationPort: port}
	case 4:
		p.SCTP = &v1alpha2.ClusterNetworkPolicyProtocolSCTP{DestinationPort: port}
	default:
		p.DestinationNamedPort = One(d, portNames)
	}
	return p
}
