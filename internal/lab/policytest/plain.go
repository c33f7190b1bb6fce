// Package policytest makes random network policies, and says slowly and plainly what they mean. It reads the
// documents themselves, and shares no code with the compiler that it checks.
package policytest

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"strings"

	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"sigs.k8s.io/network-policy-api/apis/v1alpha2"

	"twill/internal/policy"
	"twill/internal/policy/document"
	"twill/svc"
)

// A World is all that a verdict depends on.
type World struct {
	// Namespaces holds the labels of each.
	Namespaces map[string]map[string]string
	Pods       []*policy.Pod
	Nodes      map[string]*policy.Node
	Policies   []document.Document
}

// Allows gives the verdict on a connection.
func (w World) Allows(c policy.Connection) bool {
	return c.FromOwnNode || w.allows(c, true) && w.allows(c, false)
}

func (w World) allows(c policy.Connection, egress bool) bool {
	pod, peer := w.podAt(c.Server), c.Client
	if egress {
		pod, peer = w.podAt(c.Client), c.Server
	}
	if pod == nil {
		return true
	}
	if action := w.tier(v1alpha2.AdminTier, pod, peer, c, egress); action == "Accept" || action == "Deny" {
		return action == "Accept"
	}
	isolated := false
	for _, d := range w.Policies {
		spec := d.NetworkPolicy
		if spec == nil || d.Namespace != pod.Namespace || !selects(&spec.PodSelector, pod.Labels.Map()) || !lists(spec, egress) {
			continue
		}
		isolated = true
		for _, r := range spec.Ingress {
			if !egress && w.hasPeer(d.Namespace, r.From, peer) && w.hasPort(r.Ports, c) {
				return true
			}
		}
		for _, r := range spec.Egress {
			if egress && w.hasPeer(d.Namespace, r.To, peer) && w.hasPort(r.Ports, c) {
				return true
			}
		}
	}
	return !isolated && w.tier(v1alpha2.BaselineTier, pod, peer, c, egress) != "Deny"
}

func lists(spec *networkingv1.NetworkPolicySpec, egress bool) bool {
	switch {
	case len(spec.PolicyTypes) == 0:
		return !egress || len(spec.Egress) > 0
	case egress:
		return slices.Contains(spec.PolicyTypes, networkingv1.PolicyTypeEgress)
	}
	return slices.Contains(spec.PolicyTypes, networkingv1.PolicyTypeIngress)
}

func (w World) hasPeer(namespace string, peers []networkingv1.NetworkPolicyPeer, addr netip.Addr) bool {
	pod := w.podAt(addr)
	return len(peers) == 0 || slices.ContainsFunc(peers, func(p networkingv1.NetworkPolicyPeer) bool {
		holds := func(cidr string) bool { return netip.MustParsePrefix(cidr).Contains(addr) }
		switch {
		case p.IPBlock != nil:
			return holds(p.IPBlock.CIDR) && !slices.ContainsFunc(p.IPBlock.Except, holds)
		case pod == nil, p.PodSelector != nil && !selects(p.PodSelector, pod.Labels.Map()):
			return false
		case p.NamespaceSelector == nil:
			return pod.Namespace == namespace
		}
		return selects(p.NamespaceSelector, w.labelsOf(pod.Namespace))
	})
}

func (w World) hasPort(ports []networkingv1.NetworkPolicyPort, c policy.Connection) bool {
	return len(ports) == 0 || !c.Portless && slices.ContainsFunc(ports, func(p networkingv1.NetworkPolicyPort) bool {
		protocol := "TCP"
		if p.Protocol != nil {
			protocol = string(*p.Protocol)
		}
		switch {
		case !strings.EqualFold(protocol, c.Protocol.String()):
			return false
		case p.Port == nil:
			return true
		case p.Port.Type == intstr.String:
			return w.serverNames(p.Port.StrVal, c)
		case p.EndPort != nil:
			return p.Port.IntVal <= int32(c.Port) && int32(c.Port) <= *p.EndPort
		}
		return p.Port.IntVal == int32(c.Port)
	})
}

func (w World) serverNames(name string, c policy.Connection) bool {
	server := w.podAt(c.Server)
	return server != nil && slices.Contains(server.Ports, policy.NamedPort{Name: name, Protocol: c.Protocol, Number: c.Port})
}

// tier returns the action of the first rule that matches, or "".
func (w World) tier(tier v1alpha2.Tier, pod *policy.Pod, peer netip.Addr, c policy.Connection, egress bool) v1alpha2.ClusterNetworkPolicyRuleAction {
	policies := slices.DeleteFunc(slices.Clone(w.Policies), func(d document.Document) bool {
		spec := d.ClusterNetworkPolicy
		return spec == nil || spec.Tier != tier || !w.picks(spec.Subject.Namespaces, spec.Subject.Pods, pod)
	})
	slices.SortFunc(policies, func(a, b document.Document) int {
		return cmp.Or(cmp.Compare(a.ClusterNetworkPolicy.Priority, b.ClusterNetworkPolicy.Priority), cmp.Compare(a.Name, b.Name))
	})
	isClient := func(p v1alpha2.ClusterNetworkPolicyIngressPeer) bool {
		return w.picks(p.Namespaces, p.Pods, w.podAt(peer))
	}
	isServer := func(p v1alpha2.ClusterNetworkPolicyEgressPeer) bool {
		holds := func(cidr v1alpha2.CIDR) bool { return netip.MustParsePrefix(string(cidr)).Contains(peer) }
		return w.picks(p.Namespaces, p.Pods, w.podAt(peer)) || slices.ContainsFunc(p.Networks, holds) || w.isNode(p.Nodes, peer)
	}
	for _, d := range policies {
		for _, r := range d.ClusterNetworkPolicy.Ingress {
			if !egress && slices.ContainsFunc(r.From, isClient) && w.hasProtocol(r.Protocols, c) {
				return r.Action
			}
		}
		for _, r := range d.ClusterNetworkPolicy.Egress {
			if egress && slices.ContainsFunc(r.To, isServer) && w.hasProtocol(r.Protocols, c) {
				return r.Action
			}
		}
	}
	return ""
}

func (w World) picks(namespaces *metav1.LabelSelector, pods *v1alpha2.NamespacedPod, pod *policy.Pod) bool {
	switch {
	case pod == nil:
		return false
	case pods != nil:
		return selects(&pods.NamespaceSelector, w.labelsOf(pod.Namespace)) && selects(&pods.PodSelector, pod.Labels.Map())
	}
	return namespaces != nil && selects(namespaces, w.labelsOf(pod.Namespace))
}

func (w World) isNode(s *metav1.LabelSelector, addr netip.Addr) bool {
	for _, node := range w.Nodes {
		if s != nil && selects(s, node.Labels.Map()) && slices.Contains(node.Addrs, addr) {
			return true
		}
	}
	return false
}

func (w World) hasProtocol(all []v1alpha2.ClusterNetworkPolicyProtocol, c policy.Connection) bool {
	is := func(protocol svc.Protocol, p *v1alpha2.Port) bool {
		port := int32(c.Port)
		return c.Protocol == protocol && (p.Number == port || p.Range != nil && p.Range.Start <= port && port <= p.Range.End)
	}
	return len(all) == 0 || !c.Portless && slices.ContainsFunc(all, func(p v1alpha2.ClusterNetworkPolicyProtocol) bool {
		switch {
		case p.TCP != nil:
			return is(svc.TCP, p.TCP.DestinationPort)
		case p.UDP != nil:
			return is(svc.UDP, p.UDP.DestinationPort)
		case p.SCTP != nil:
			return is(svc.SCTP, p.SCTP.DestinationPort)
		}
		return w.serverNames(p.DestinationNamedPort, c)
	})
}

func (w World) podAt(addr netip.Addr) (newest *policy.Pod) {
	for _, pod := range w.Pods {
		if slices.Contains(pod.Addrs, addr) && (newest == nil || pod.Created.After(newest.Created)) {
			newest = pod
		}
	}
	return newest
}

func (w World) labelsOf(namespace string) map[string]string {
	labels := map[string]string{"kubernetes.io/metadata.name": namespace}
	maps.Copy(labels, w.Namespaces[namespace])
	return labels
}

func selects(s *metav1.LabelSelector, labels map[string]string) bool {
	for key, want := range s.MatchLabels {
		if value, has := labels[key]; !has || value != want {
			return false
		}
	}
	for _, e := range s.MatchExpressions {
		value, has := labels[e.Key]
		listed := has && slices.Contains(e.Values, value)
		met := map[metav1.LabelSelectorOperator]bool{"In": listed, "NotIn": !listed, "Exists": has, "DoesNotExist": !has}
		if !met[e.Operator] {
			return false
		}
	}
	return true
}
