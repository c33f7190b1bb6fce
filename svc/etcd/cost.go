package etcd

import (
	"fmt"

	"twill/svc"
)

// maxEntries bounds what one service costs each node. The limits on its single lists do not, since
// the kernel holds every endpoint, and every source range, once for each frontend.
const maxEntries = 100_000

func entries(s *svc.Service) int {
	frontends := len(s.Ports) * (1 + len(s.ExternalIPs) + len(s.LoadBalancerIPs))
	for _, p := range s.Ports {
		if p.NodePort != 0 {
			frontends++
		}
	}
	return frontends*max(len(s.Endpoints), 1) + len(s.Ports)*len(s.LoadBalancerIPs)*len(s.SourceRanges)
}

// checkCost lets a service that is stored over the limit stay as it is, or shrink.
func checkCost(s, before *svc.Service) error {
	cost := entries(s)
	if cost <= max(maxEntries, entries(before)) {
		return nil
	}
	reason := fmt.Sprintf("its ports, times its addresses, times its endpoints and source ranges, make %d entries "+
		"on every node, over the limit of %d; use fewer", cost, maxEntries)
	return &svc.FieldError{Field: "ports", Reason: reason}
}
