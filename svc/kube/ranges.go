package kube

import (
	"context"
	"maps"
	"net/netip"
	"slices"
	"time"

	networkingv1 "k8s.io/api/networking/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"twill/internal/control/kubeapi"
)

const (
	// absentInterval is how often a cluster that predates ServiceCIDRs is asked whether it has been upgraded.
	absentInterval = 10 * time.Minute
	// forbiddenInterval is shorter, since an API server that has just started may refuse anyone.
	forbiddenInterval = 15 * time.Second
)

// WatchRanges reports the ranges of all ServiceCIDRs and each change to them, until the context
// ends. A cluster before Kubernetes 1.33 has none.
func WatchRanges(ctx context.Context, api *kubeapi.Client, apply func([]netip.Prefix)) {
	for ctx.Err() == nil {
		served, absent := context.WithCancel(ctx)
		var all map[string][]netip.Prefix // Nil until the first listing.
		pause := absentInterval
		kubeapi.Informer[*networkingv1.ServiceCIDR, []netip.Prefix]{
			Group: api.Networking, Resource: "servicecidrs", Example: new(networkingv1.ServiceCIDR), Trim: rangesOf,
			Apply: func(c kubeapi.Change[[]netip.Prefix]) {
				if c.Full {
					all = map[string][]netip.Prefix{}
				}
				maps.Copy(all, c.Put)
				for _, name := range c.Deleted {
					delete(all, name)
				}
				ranges := slices.Concat(slices.Collect(maps.Values(all))...)
				slices.SortFunc(ranges, netip.Prefix.Compare)
				apply(slices.Compact(ranges))
			},
			Report: func(err error) {
				// Ranges that were listed stand, and the informer goes on trying.
				if forbidden := apierrors.IsForbidden(err); (forbidden || apierrors.IsNotFound(err)) && all == nil {
					if forbidden {
						pause = forbiddenInterval
					}
					apply(nil)
					absent()
				}
			},
		}.Run(served, api)
		absent()
		select {
		case <-ctx.Done():
		case <-time.After(pause):
		}
	}
}

func rangesOf(k *networkingv1.ServiceCIDR) (ranges []netip.Prefix) {
	for _, text := range k.Spec.CIDRs {
		if p, err := netip.ParsePrefix(text); err == nil {
			ranges = append(ranges, p.Masked())
		}
	}
	return ranges
}
