package metrics

import (
	"fmt"
	"net/netip"
	"testing"

	"twill/internal/netfilter/firewall"
	"twill/internal/node/localapi"
	"twill/svc"
)

func TestSeriesAreBoundedAndLoseNoCount(t *testing.T) {
	const size = 5000
	s := Snapshot{Traffic: map[svc.Frontend]firewall.Traffic{}, Owners: map[svc.Frontend]svc.ID{}}
	for i := range size {
		addr := netip.AddrFrom4([4]byte{10, byte(i >> 8), byte(i), 0})
		f := svc.Frontend{Addr: netip.AddrPortFrom(addr, 80)}
		s.Traffic[f], s.Owners[f] = firewall.Traffic{Connections: 2}, svc.ID(fmt.Sprint(i))
		s.Peers = append(s.Peers, localapi.Peer{Node: fmt.Sprint(i), Subnet: netip.PrefixFrom(addr, 24), State: localapi.Reachable})
	}
	m := New()
	m.Describe(func() Snapshot { return s })
	for scrape := range 2 {
		families, err := m.registry.Gather()
		if err != nil {
			t.Fatal(err)
		}
		connections := 0.0
		for _, family := range families {
			if len(family.GetMetric()) > mostServices+1 {
				t.Errorf("%s has %d series", family.GetName(), len(family.GetMetric()))
			}
			for _, series := range family.GetMetric() {
				if family.GetName() == "twill_service_connections_total" {
					connections += series.GetCounter().GetValue()
				}
			}
		}
		if connections != 2*size {
			t.Errorf("scrape %d: %v connections, want %d", scrape, connections, 2*size)
		}
	}
}
