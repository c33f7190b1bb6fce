package main

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/pflag"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/validation"

	"twill/internal/policy"
	"twill/internal/policy/document"
	"twill/svc"
)

// policyFlags is the short form of a NetworkPolicy. An empty value is refused, since one from an unset variable would
// otherwise admit everyone.
type policyFlags struct{ to, from, ports []string }

func addPolicyFlags(flags *pflag.FlagSet) *policyFlags {
	f := new(policyFlags)
	flags.StringArrayVar(&f.to, "to", nil,
		"`labels` that the isolated pods all have, as KEY=VALUE[,KEY=VALUE]; namespace=NAME alone is all of its pods")
	flags.StringArrayVar(&f.from, "from", nil,
		"`clients` to admit: KEY=VALUE[,KEY=VALUE] for pods, in the same namespace unless namespace=NAME is among them, "+
			"or a CIDR; may be repeated")
	flags.StringArrayVar(&f.ports, "port", nil,
		"`port` of the pods to admit them to, as NUMBER, FIRST-LAST or NAME, then /tcp, /udp or /sctp; may be repeated")
	return f
}

func (f *policyFlags) document(name string) (document.Document, error) {
	spec := &networkingv1.NetworkPolicySpec{PolicyTypes: []networkingv1.PolicyType{networkingv1.PolicyTypeIngress}}
	d := document.Document{Name: name, NetworkPolicy: spec}
	if len(f.to) == 0 {
		return d, errors.New("a policy needs --to, such as --to app=db")
	}
	namespace, selector, err := parsePodLabels(strings.Join(f.to, ","))
	if err != nil {
		return d, fmt.Errorf("--to: %w", err)
	}
	if before, after, ok := strings.Cut(name, "/"); ok {
		d.Namespace, d.Name = before, after
	}
	d.Namespace, spec.PodSelector = cmp.Or(d.Namespace, namespace, policy.DefaultNamespace), *selector
	if namespace != "" && namespace != d.Namespace {
		return d, fmt.Errorf("--to: a policy of the namespace %q cannot pick pods of %q", d.Namespace, namespace)
	}
	var rule networkingv1.NetworkPolicyIngressRule
	for _, text := range f.from {
		peer, err := parsePeer(text)
		if err != nil {
			return d, fmt.Errorf("--from: %w", err)
		}
		rule.From = append(rule.From, peer)
	}
	for _, list := range f.ports {
		for text := range strings.SplitSeq(list, ",") {
			port, err := parsePolicyPort(text)
			if err != nil {
				return d, fmt.Errorf("--port: %w", err)
			}
			rule.Ports = append(rule.Ports, port)
		}
	}
	if len(rule.From)+len(rule.Ports) > 0 {
		spec.Ingress = append(spec.Ingress, rule)
	}
	_, mistakes := d.Policy()
	return d, mistakes.ToAggregate()
}

// parsePodLabels takes out the namespace, since the pods of the default one have no such label.
func parsePodLabels(text string) (namespace string, _ *metav1.LabelSelector, _ error) {
	labels := map[string]string{}
	for pair := range strings.SplitSeq(text, ",") {
		key, value, ok := strings.Cut(strings.TrimSpace(pair), "=")
		if !ok || value == "" || len(validation.IsQualifiedName(key))+len(validation.IsValidLabelValue(value)) > 0 {
			return "", nil, fmt.Errorf("%q is not a label such as app=db; a policy takes no patterns", pair)
		}
		if other, twice := labels[key]; twice && other != value {
			return "", nil, fmt.Errorf("no pod has both %s=%s and %[1]s=%[3]s", key, other, value)
		}
		labels[key] = value
	}
	namespace = labels[policy.NamespaceLabel]
	delete(labels, policy.NamespaceLabel)
	return namespace, &metav1.LabelSelector{MatchLabels: labels}, nil
}

func parsePeer(text string) (peer networkingv1.NetworkPolicyPeer, err error) {
	if strings.Contains(text, "=") {
		var namespace string
		if namespace, peer.PodSelector, err = parsePodLabels(text); namespace != "" {
			peer.NamespaceSelector = &metav1.LabelSelector{MatchLabels: map[string]string{policy.NameLabel: namespace}}
		}
		return peer, err
	}
	block, err := netip.ParsePrefix(text)
	if addr, failure := parseAddr(text); failure == nil && addr.IsValid() {
		block, err = netip.PrefixFrom(addr, addr.BitLen()), nil
	}
	switch {
	case err != nil:
		return peer, fmt.Errorf("%q is neither labels such as app=api nor a range such as 192.0.2.0/24", text)
	case block != block.Masked():
		return peer, fmt.Errorf("%s has bits beyond its prefix length; write %s, or the address alone", block, block.Masked())
	}
	peer.IPBlock = &networkingv1.IPBlock{CIDR: block.String()}
	return peer, nil
}

func parsePolicyPort(text string) (port networkingv1.NetworkPolicyPort, _ error) {
	var protocol svc.Protocol
	ports, word, hasProtocol := strings.Cut(strings.TrimSpace(text), "/")
	if hasProtocol {
		if err := protocol.UnmarshalText([]byte(word)); err != nil {
			return port, err
		}
	}
	port.Protocol = new(corev1.Protocol(strings.ToUpper(protocol.String())))
	if !hasProtocol && slices.Contains([]string{"tcp", "udp", "sctp", "icmp"}, ports) {
		return port, fmt.Errorf("%q is a protocol; write ports before it, as in 53/udp, or for a port of that name %[1]s/tcp. "+
			"Only a policy without --port admits ICMP", ports)
	}
	if len(validation.IsValidPortName(ports)) == 0 {
		port.Port = new(intstr.FromString(ports))
		return port, nil
	}
	start, end, isRange := strings.Cut(ports, "-")
	first, err := strconv.ParseUint(start, 10, 16)
	last := first
	if err == nil && isRange {
		last, err = strconv.ParseUint(end, 10, 16)
		port.EndPort = new(int32(last))
	}
	if err != nil || first == 0 || last < first {
		return port, fmt.Errorf("%q is not a port from 1 to 65535, a range such as 8000-8080, or a port's name", text)
	}
	port.Port = new(intstr.FromInt32(int32(first)))
	return port, nil
}
