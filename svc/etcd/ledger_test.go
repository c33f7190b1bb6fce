package etcd

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"twill/internal/lab/etcdtest"
	"twill/subnet"
	"twill/svc"
)

func TestALedgerCoversAllThatIsHeld(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var l ledger
		all := map[holding]bool{}
		for range 3 {
			held := map[holding]svc.ID{}
			step := rapid.IntRange(1, 3).Draw(t, "step")
			first, count := rapid.IntRange(1, 2000).Draw(t, "first"), rapid.IntRange(0, 2*maxRuns).Draw(t, "count")
			for n := first; n < first+count*step; n += step {
				addr := netip.AddrFrom4([4]byte{10, 96, byte(n >> 8), byte(n)})
				for _, h := range []holding{{addr: addr}, {port: uint16(n), protocol: svc.UDP}} {
					held[h], all[h] = "s", true
				}
			}
			value, _ := ledgerFormat.Encode(l.with(held, 1))
			l = *decodeLedger(value, 1)
		}
		for h := range all {
			if !l.covers(h) {
				t.Fatalf("%v is held, and not in %v", h, l)
			}
		}
		if len(l.IPv4) > maxRuns || l.covers(holding{port: 5000, protocol: svc.UDP}) {
			t.Fatalf("the ledger holds too much: %v", l)
		}
	})
}

func TestCreatesReadOtherServicesOnlyInDoubt(t *testing.T) {
	e := etcdtest.Start(t, `{"Network":"10.244.0.0/16","ServiceNetwork":"10.96.0.0/29"}`)
	c := New(e.Store)
	create := func(want string, d svc.Draft) {
		t.Helper()
		r, err := c.Create(t.Context(), d)
		if got := fmt.Sprint(r.Service.ClusterIPs, err); !strings.Contains(got, want) {
			t.Fatalf("%s: got %s, want %s", d.Service.Name, got, want)
		}
	}
	put := func(name, ip string) {
		const value = `{"version":1,"name":%q,"clusterIPs":[%q],"ports":[{"port":80}]}`
		e.Put(t, e.Keys.Services()+name, fmt.Sprintf(value, name, ip))
	}
	remove := func(id svc.ID) {
		if err := c.Delete(t.Context(), id); err != nil {
			t.Fatal(err)
		}
	}
	create("10.96.0.2]", draft("a"))
	remove("a")
	// Only a read of all services would show that the first address is free again.
	create("10.96.0.3]", draft("b"))
	create("10.96.0.2]", draft("asks", "10.96.0.2"))
	create(`service "b" has it`, draft("clash", "10.96.0.3"))

	// This is how a release without a ledger replaces one service by another.
	remove("asks")
	put("old", "10.96.0.4")
	e.Put(t, e.Keys.Allocation(), `{"version":1}`)
	create(`service "old" has it`, draft("clash", "10.96.0.4"))
	create("10.96.0.2]", draft("c"))

	put("by-hand", "10.96.0.5")
	create("10.96.0.6]", draft("d"))
	remove("b")
	create("10.96.0.3]", draft("e"))
	create("10.96.0.1]", draft("f"))
	create("is full", draft("g"))
}

func TestReservedPortsAreNeitherTakenNorAllocated(t *testing.T) {
	server, other := netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2")
	c := New(etcdtest.Start(t, network).Store).Reserving(func(subnet.Config) []Reservation {
		return []Reservation{{Port: firstNodePort, Use: "etcd", At: func(a netip.Addr) bool { return a == server }}}
	})
	same := []svc.Port{{Port: firstNodePort}}
	for want, s := range map[string]svc.Service{
		"nodePort: 30000/tcp is the port of etcd": {Ports: []svc.Port{{Port: 80, NodePort: firstNodePort}}},
		"healthCheckNodePort: 30000":              {Ports: same, HealthCheckNodePort: firstNodePort, ExternalPolicy: svc.Local},
		"192.0.2.1:30000/tcp":                     {Ports: same, LoadBalancerIPs: []netip.Addr{other, server}},
	} {
		s.Name = "web"
		if _, err := c.Create(t.Context(), svc.Draft{Service: s}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	s := svc.Service{Name: "web", Ports: same, ExternalIPs: []netip.Addr{other}}
	r, err := c.Create(t.Context(), svc.Draft{Service: s, NodePorts: true})
	if err != nil || r.Service.Ports[0].NodePort != firstNodePort+1 {
		t.Errorf("got %+v, %v; want the next node port", r, err)
	}
}

func TestTheLimitOnCostIsForNewWrites(t *testing.T) {
	e := etcdtest.Start(t, network)
	c, big := New(e.Store), draft("big", "10.96.0.9")
	for i := range 400 {
		endpoint := svc.Endpoint{Addr: netip.AddrFrom4([4]byte{10, 244, byte(i >> 8), byte(i)})}
		big.Service.Ports = append(big.Service.Ports, svc.Port{Port: uint16(1000 + i)})
		big.Service.Endpoints = append(big.Service.Endpoints, endpoint)
	}
	if _, err := c.Create(t.Context(), big); err == nil || !strings.Contains(err.Error(), "over the limit") {
		t.Fatalf("a new service of 401 ports and 400 endpoints: %v", err)
	}
	value, _ := serviceFormat.Encode(big.Service)
	e.Put(t, c.key("big"), string(value))
	if _, err := c.Edit(t.Context(), "big", func(d *svc.Draft) error {
		d.Service.Endpoints = d.Service.Endpoints[1:]
		return nil
	}); err != nil {
		t.Errorf("shrinking the same service, once it is stored: %v", err)
	}
}
