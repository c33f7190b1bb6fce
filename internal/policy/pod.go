package policy

import (
	"net/netip"
	"time"

	"twill/svc"
)

// A Pod is what policy knows of one that has a network of its own. A pod in its node's network is never a Pod. No one
// changes one that has been handed on.
type Pod struct {
	// ID has no namespace if the pod is a container that runs beside Kubernetes. No selector picks such a one.
	ID
	// UID is the one that the kubelet gives the CNI plugin. It is empty without Kubernetes.
	UID    string
	Labels Labels
	// Addrs is empty for a pod that has none yet, or that has ended.
	Addrs []netip.Addr
	Ports []NamedPort
	// Routes says that the operator lets it send and receive for other addresses than its own.
	Routes bool
	// Created settles which of two pods has an address that both claim: the newer.
	Created time.Time
}

// numbers returns the ports with a name. Each container may give it to another.
func (p *Pod) numbers(name string, protocol svc.Protocol) (all []uint16) {
	for _, port := range p.Ports {
		if port.Name == name && port.Protocol == protocol {
			all = append(all, port.Number)
		}
	}
	return all
}

// A NamedPort is a port of one of a pod's containers.
type NamedPort struct {
	Name     string
	Protocol svc.Protocol
	Number   uint16
}

// A Node is what a rule's `nodes` peer selects among.
type Node struct {
	Labels Labels
	Addrs  []netip.Addr
}

// Without Kubernetes, a pod's namespace is the value of its NamespaceLabel, or else DefaultNamespace.
const (
	NamespaceLabel   = "namespace"
	DefaultNamespace = "default"
)

// NamespaceOf returns the namespace of a pod that is not Kubernetes'.
func NamespaceOf(labels map[string]string) string {
	if name := labels[NamespaceLabel]; name != "" {
		return name
	}
	return DefaultNamespace
}
