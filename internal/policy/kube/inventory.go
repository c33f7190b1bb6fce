package kube

import (
	"context"
	"net/netip"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"

	"twill/internal/control/kubeapi"
	"twill/internal/policy"
	"twill/internal/reconcile/publish"
	"twill/internal/reconcile/unwind"
)

// WatchInventory publishes each kind of object from its first listing on.
func (r *Reader) WatchInventory(ctx context.Context, to *policy.Inventory, report func(error)) {
	var wg sync.WaitGroup
	defer unwind.Wait(&wg)
	stale, pods := &staleness{report: report}, newPodSet(to)
	wg.Go(func() {
		kubeapi.Informer[*corev1.Namespace, policy.Labels]{
			Group:    r.api.Core,
			Resource: "namespaces",
			Paged:    true,
			Example:  new(corev1.Namespace),
			Trim:     func(n *corev1.Namespace) policy.Labels { return policy.LabelsOf(n.Labels) },
			Apply:    pods.takeNamespaces,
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
