package kube

import (
	"cmp"
	"reflect"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"

	"twill/internal/control/kubeapi"
	"twill/internal/policy"
	"twill/internal/reconcile/publish"
	"twill/svc"
)

// A podSet keeps a cluster's pods in little memory. It publishes none before its namespace, whose watch may lag: a
// policy that selects by the namespace's labels would misjudge the pod until then.
type podSet struct {
	to *policy.Inventory
	// last is the pod that was trimmed before. A listing has replicas in a row, and those share what they have in common.
	last *policy.Pod

	mu     sync.Mutex
	listed bool
	// held is the pods whose namespaces are not known.
	held map[policy.ID]*policy.Pod
}

func newPodSet(to *policy.Inventory) *podSet {
	return &podSet{to: to, last: new(policy.Pod), held: map[policy.ID]*policy.Pod{}}
}

// trim returns nil for a pod in its node's network.
func (s *podSet) trim(k *corev1.Pod) *policy.Pod {
	if k.Spec.HostNetwork {
		return nil
	}
	pod := podOf(k)
	// A second listing must not double the memory.
	if known, ok := s.to.Pods.Get(pod.ID); ok && reflect.DeepEqual(known, pod) {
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
	s.mu.Lock()
	defer s.mu.Unlock()
	if c.Full {
		clear(s.held)
		s.listed = true
	}
	var deleted []policy.ID
	for _, key := range c.Deleted {
		delete(s.held, idOf(key))
		deleted = append(deleted, idOf(key))
	}
	put := make(map[policy.ID]*policy.Pod, len(c.Put))
	for key, pod := range c.Put {
		id := idOf(key)
		delete(s.held, id)
		switch {
		case pod == nil:
			deleted = append(deleted, id)
		case s.hasNamespace(pod):
			put[pod.ID] = pod
		default:
			s.held[pod.ID], deleted = pod, append(deleted, id)
		}
	}
	if s.to.Namespaces.Extent() == publish.Complete {
		passOn(&s.to.Pods, c.Full, put, deleted)
	}
}

func (s *podSet) hasNamespace(pod *policy.Pod) bool {
	_, known := s.to.Namespaces.Get(pod.Namespace)
	return known
}

// takeNamespaces publishes them, and then the pods that have waited for them.
func (s *podSet) takeNamespaces(c kubeapi.Change[policy.Labels]) {
	s.mu.Lock()
	defer s.mu.Unlock()
	passOn(&s.to.Namespaces, c.Full, c.Put, c.Deleted)
	if !s.listed {
		return
	}
	freed, held := map[policy.ID]*policy.Pod{}, map[policy.ID]*policy.Pod{}
	for id, pod := range s.held {
		if s.hasNamespace(pod) {
			freed[id] = pod
		} else {
			held[id] = pod
		}
	}
	s.held = held
	passOn(&s.to.Pods, false, freed, nil)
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
