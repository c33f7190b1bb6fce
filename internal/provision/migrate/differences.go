package migrate

import (
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"twill/internal/ipmath"
	"twill/subnet"
)

// noteDifferences names the rows of the table in docs/reference/kubernetes.md that apply to a cluster.
func (r *Report) noteDifferences(c *cluster, network subnet.Config) {
	differs := func(name, text string, to []string) {
		if len(to) > 0 {
			add(&r.Warnings, "Unlike kube-proxy (%s): %s This concerns %s.", name, text, quoted(to))
		}
	}
	reserved := slices.Concat(network.Networks(), c.serviceRanges)
	isReserved := func(text string) bool {
		addr, err := netip.ParseAddr(text)
		return err == nil && ipmath.Within(reserved, addr)
	}
	var outside, inside, checked []string
	for _, s := range c.services {
		name := s.Namespace + "/" + s.Name
		addrs := slices.Clone(s.Spec.ExternalIPs)
		for _, ingress := range s.Status.LoadBalancer.Ingress {
			addrs = append(addrs, ingress.IP)
		}
		if len(addrs) > 0 || slices.ContainsFunc(s.Spec.Ports, func(p corev1.ServicePort) bool { return p.NodePort != 0 }) {
			outside = append(outside, name)
		}
		if slices.ContainsFunc(addrs, isReserved) {
			inside = append(inside, name)
		}
		if s.Spec.HealthCheckNodePort != 0 {
			checked = append(checked, name)
		}
	}
	differs("node-source", "a node's own connections to cluster IPs and to pods come from its bridge (.1), and not from its tunnel (.0) or its own address.",
		[]string{"any rule or list of clients that names those addresses"})
	differs("pod-source", "a pod that calls a node port, an outside address or a host port through its own node is seen with its own address.",
		append(outside, "any pod with a host port"))
	differs("inside-address", "an external IP or load-balancer address in the pod or service network is not served.", inside)
	differs("health-check-port", "twill opens no health-check node port in a firewall whose INPUT policy is DROP.", checked)
	differs("metrics", "the metrics have other names, which docs/reference/metrics.md lists.",
		[]string{"any dashboard or alert that uses kubeproxy_*"})
}
