// Package svctest makes services for tests and benchmarks.
package svctest

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"pgregory.net/rapid"

	"twill/svc"
)

func addrs(texts ...string) (all []netip.Addr) {
	for _, text := range texts {
		all = append(all, netip.MustParseAddr(text))
	}
	return all
}

// Node returns the node on which some of the drawn endpoints run.
func Node() svc.Node {
	own := addrs("192.0.2.1", "2001:db8::1")
	return svc.Node{
		Name: "here", Zone: "east", Addrs: own, NodePortAddrs: append(addrs("127.0.0.1"), own...),
		Subnets: []netip.Prefix{netip.MustParsePrefix("10.244.1.0/24"), netip.MustParsePrefix("fd00:10:244:1::/64")},
	}
}

func some[T comparable](t *rapid.T, label string, most int, pool ...T) []T {
	drawn := rapid.SliceOfNDistinct(rapid.SampledFrom(pool), 0, most, rapid.ID).Draw(t, label)
	if len(drawn) == 0 {
		return nil
	}
	return drawn
}

func one[T any](t *rapid.T, label string, pool ...T) T { return rapid.SampledFrom(pool).Draw(t, label) }

// Service draws a valid service. Names, addresses and ports come from small pools, so that
// services often replace and contest each other.
func Service() *rapid.Generator[svc.Service] {
	return rapid.Custom(func(t *rapid.T) svc.Service {
		n := one(t, "number", "1", "2", "3")
		outside := addrs("203.0.113.1", "203.0.113.2", "192.0.2.1", "2001:db8:1::1")
		s := svc.Service{
			Name: "service-" + n, Created: time.Unix(one[int64](t, "created", 1, 2), 0).UTC(),
			ClusterIPs:  one(t, "families", addrs("10.96.0."+n), addrs("fd00:10:96::"+n), addrs("fd00:10:96::"+n, "10.96.0."+n)),
			ExternalIPs: some(t, "external", 2, outside...), LoadBalancerIPs: some(t, "balancers", 2, outside...),
			SourceRanges: some(t, "ranges", 2, netip.MustParsePrefix("192.0.2.0/24"), netip.MustParsePrefix("198.51.100.0/25"),
				netip.MustParsePrefix("0.0.0.0/0"), netip.MustParsePrefix("2001:db8:2::/48")),
			InternalPolicy: one(t, "internal", svc.Cluster, svc.Local), ExternalPolicy: one(t, "external policy", svc.Cluster, svc.Local),
			AffinitySeconds: one[uint32](t, "affinity", 0, 0, 60, 600), Prefer: one(t, "prefer", svc.Anywhere, svc.SameZone, svc.SameNode),
			Scheduler: one(t, "scheduler", svc.DefaultScheduler, svc.SourceHash, svc.RoundRobin),
			Ports: append(some(t, "ports", 2, svc.Port{Protocol: svc.UDP, Port: 80, NodePort: 30080}, svc.Port{Port: 443, TargetPort: 8443, NodePort: 30443}),
				svc.Port{Name: "web", Port: 80, TargetPort: one[uint16](t, "target", 0, 8080)}),
		}
		pool := addrs("10.244.1.2", "10.244.1.3", "10.244.2.2", "10.244.3.2", "192.0.2.1", "198.51.100.7", "fd00:10:244:1::2", "fd00:10:244:2::2")
		for range rapid.IntRange(0, 6).Draw(t, "endpoints") {
			s.Endpoints = append(s.Endpoints, svc.Endpoint{
				Addr: one(t, "address", pool...), Weight: one[uint16](t, "weight", 0, 0, 2, 7, 65535), Zone: one(t, "zone", "", "east", "west"),
				State: one(t, "state", svc.Ready, svc.Ready, svc.Draining, svc.Unready, svc.Terminating),
			})
		}
		return s
	})
}

// Numbered returns the service with a number, of a cluster that has very many. Its endpoints are
// spread over the pod network.
func Numbered(n, endpoints int) svc.Service {
	s := svc.Service{
		Name: fmt.Sprint("service-", n), ClusterIPs: []netip.Addr{netip.AddrFrom4([4]byte{10, 96, byte(10 + n/250), byte(1 + n%250)})},
		Ports: []svc.Port{{Port: 80, TargetPort: uint16(8000 + n/250)}},
	}
	for i := range endpoints {
		s.Endpoints = append(s.Endpoints, svc.Endpoint{Addr: netip.AddrFrom4([4]byte{10, 244, byte(1 + (n+i)%250), byte(2 + (n%50*5+i/250)%250)})})
	}
	return s
}

// An Edit is one kind of change to a service's endpoints.
type Edit struct {
	Name  string
	Apply func([]svc.Endpoint) []svc.Endpoint
}

// Edits returns an addition, a replacement and a removal, which together keep the count of endpoints.
func Edits(round int) []Edit {
	fresh := func(n int) svc.Endpoint {
		return svc.Endpoint{Addr: netip.AddrFrom4([4]byte{10, 244, byte(251 + n), byte(1 + round%250)})}
	}
	return []Edit{
		{"add", func(e []svc.Endpoint) []svc.Endpoint { return append(slices.Clip(e), fresh(0)) }},
		{"replace", func(e []svc.Endpoint) []svc.Endpoint { return append(slices.Clip(e[1:]), fresh(1)) }},
		{"remove", func(e []svc.Endpoint) []svc.Endpoint { return e[1:] }},
	}
}
