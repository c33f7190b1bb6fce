package kube

import (
	"cmp"
	"context"
	"net/netip"
	"reflect"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"

	"twill/internal/control/kubeapi"
	"twill/internal/policy"
	"twill/internal/reconcile/publish"
	"twill/internal/reconcile/unwind"
	"twill/svc"
)

// WatchInventory publishes each kind of object from its first listing on.
func (r *Reader) WatchInventory(ctx context.Context, to *policy.Inventory, report func(error)) {
	var wg sync.WaitGroup
	defer unwind.Wait(&wg)
	stale := &staleness{report: report}
	wg.Go(func() {
		kubeapi.Informer[*corev1.Namespace, policy.Labels]{
			Group:    r.api.Core,
			Resource: "namespaces",
			Paged:    true,
			Example:  new(corev1.Namespace),
			Trim:     func(n *corev1.Namespace) policy.Labels { return policy.LabelsOf(n.Labels) },
			Apply:    func(c kubeapi.Change[policy.Labels]) { passOn(&to.Namespaces, c.Full, c.Put, c.Deleted) },
			Report:   stale.reporter(),
		}.Run(ctx, r.api)
	})
	wg.Go(func() {
		kubeapi.Informer[*corev1.Node, *policy.Node]{
			Group:    r.api.Core,
			Resource: "nodes",
			Paged:    true,
			Example:  new(corev1.Node),
			Trim:     nodeOf,
			Apply:    func(c kubeapi.Change[*policy.Node]) { passOn(&to.Nodes, c.Full, c.Put, c.Deleted) },
			Report:   stale.reporter(),
		}.Run(ctx, r.api)
	})
	pods := &podSet{to: &to.Pods, last: new(policy.Pod)}
	kubeapi.Informer[*corev1.Pod, *policy.Pod]{
		Group:    r.api.Core,
		Resource: "pods",
		Paged:    true,
		Example:  new(corev1.Pod),
		Trim:     pods.trim,
		Apply:    pods.take,
		Report:   stale.reporter(),
	}.Run(ctx, r.api)
}

func passOn[K comparable, V any](to *publish.MapVar[K, V], full bool, put map[K]V, deleted []K) {
	if full {
		to.Replace(put, publish.Complete)
	} else {
		to.Apply(publish.Change[K, V]{Put: put, Deleted: deleted, Extent: publish.Complete})
	}
}

// A podSet keeps a cluster's pods in little memory.
type podSet struct {
	to *publish.MapVar[policy.ID, *policy.Pod]
	// last is the pod that came before. A listing has replicas in a row, and those share what they have in common.
	last *policy.Pod
}

// trim returns nil for a pod in its node's network.
func (s *podSet) trim(k *corev1.Pod) *policy.Pod {
	if k.Spec.HostNetwork {
		return nil
	}
	pod := podOf(k)
	// A second listing must not double the memory.
	if known, ok := s.to.Get(pod.ID); ok && reflect.DeepEqual(known, pod) {
		return known
	}
	if pod.Namespace == s.last.Namespace {
		pod.Namespace = s.last.Namespace
	}
	if slices.Equal(pod.Labels, s.last.Labels) {
		pod.Labels = s.last.Labels
	}
	if slices.Equal(pod.Ports, s.last.Ports) {
		pod.Ports = s.last.Ports
	}
	s.last = pod
	return pod
}

func (s *podSet) take(c kubeapi.Change[*policy.Pod]) {
	var deleted []policy.ID
	for _, key := range c.Deleted {
		deleted = append(deleted, idOf(key))
	}
	put := make(map[policy.ID]*policy.Pod, len(c.Put))
	for key, pod := range c.Put {
		if pod != nil {
			put[pod.ID] = pod
		} else {
			deleted = append(deleted, idOf(key))
		}
	}
	passOn(s.to, c.Full, put, deleted)
}

func podOf(k *corev1.Pod) *policy.Pod {
	pod := &policy.Pod{
		ID: policy.ID{Namespace: k.Namespace, Name: k.Name},
		// The kubelet runs a static pod under another UID than that of its mirror in the API.
		UID:     cmp.Or(k.Annotations[corev1.MirrorPodAnnotationKey], string(k.UID)),
		Labels:  policy.LabelsOf(k.Labels),
		Created: k.CreationTimestamp.Time,
	}
	if phase := k.Status.Phase; phase != corev1.PodSucceeded && phase != corev1.PodFailed {
		for _, ip := range k.Status.PodIPs {
			pod.Addrs = withAddr(pod.Addrs, ip.IP)
		}
	}
	for i := range k.Spec.Containers {
		pod.Ports = withPorts(pod.Ports, &k.Spec.Containers[i])
	}
	for i := range k.Spec.InitContainers {
		if c := &k.Spec.InitContainers[i]; c.RestartPolicy != nil && *c.RestartPolicy == corev1.ContainerRestartPolicyAlways {
			pod.Ports = withPorts(pod.Ports, c)
		}
	}
	return pod
}

var protocols = map[corev1.Protocol]svc.Protocol{
	"":                  svc.TCP,
	corev1.ProtocolTCP:  svc.TCP,
	corev1.ProtocolUDP:  svc.UDP,
	corev1.ProtocolSCTP: svc.SCTP,
}

func withPorts(ports []policy.NamedPort, c *corev1.Container) []policy.NamedPort {
	for _, p := range c.Ports {
		if protocol, known := protocols[p.Protocol]; known && p.Name != "" {
			ports = append(ports, policy.NamedPort{Name: p.Name, Protocol: protocol, Number: uint16(p.ContainerPort)})
		}
	}
	return ports
}

func nodeOf(k *corev1.Node) *policy.Node {
	node := &policy.Node{Labels: policy.LabelsOf(k.Labels)}
	for _, a := range k.Status.Addresses {
		node.Addrs = withAddr(node.Addrs, a.Address)
	}
	return node
}

// withAddr adds nothing for a host name, or for an address that is there.
func withAddr(addrs []netip.Addr, text string) []netip.Addr {
	addr, err := netip.ParseAddr(text)
	if addr = addr.Unmap().WithZone(""); err != nil || slices.Contains(addrs, addr) {
		return addrs
	}
	return append(addrs, addr)
}
