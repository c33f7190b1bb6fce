package setup

import (
	"fmt"
	"net/netip"
	"strings"
	"sync"
	"testing"

	"twill/internal/lab/etcdtest"
	"twill/subnet"
	leases "twill/subnet/etcd"
	"twill/svc"
	services "twill/svc/etcd"
)

const network = `{"Network":"10.244.0.0/16","ServiceNetwork":"10.96.0.0/16","Backend":{"Type":"vxlan"}}`

func prefixes(text string) []netip.Prefix { return []netip.Prefix{netip.MustParsePrefix(text)} }

func TestAnEditChangesOnlyItsParts(t *testing.T) {
	e := NetworkEdit{Ranges: Ranges{Pods: prefixes("fd00::/56")}, Backend: "udp", FastPath: new(false)}
	got, err := e.Apply([]byte(`{"network":"10.0.0.0/8","Other":1,"backend":{"type":"vxlan","Port":7}}`))
	const want = `{"Backend":{"FastPath":false,"Port":7,"Type":"udp"},` +
		`"EnableIPv4":false,"EnableIPv6":true,"IPv6Network":"fd00::/56","Other":1}`
	if string(got) != want {
		t.Errorf("got %s, %v; want %s", got, err, want)
	}
}

func TestEditsAtOnceAreAllKept(t *testing.T) {
	store := etcdtest.Start(t, network)
	for round := range 20 {
		edits := []NetworkEdit{
			{Ranges: Ranges{Pods: prefixes(fmt.Sprintf("10.%d.0.0/16", 200+round))}},
			{Ranges: Ranges{Services: prefixes(fmt.Sprintf("10.%d.0.0/16", 100+round))}},
			{Domain: fmt.Sprint("round", round)},
			{MTU: uint16(1400 + round)},
			{FastPath: new(round%2 == 0)},
		}
		var writers sync.WaitGroup
		for _, e := range edits {
			writers.Go(func() {
				if _, err := SetNetwork(t.Context(), store.Store, nil, e, false); err != nil {
					t.Error(err)
				}
			})
		}
		writers.Wait()
		stored := store.Dump(t, store.Keys.Config())[store.Keys.Config()]
		for _, e := range edits {
			if again, err := e.Apply([]byte(stored)); err != nil || string(again) != stored {
				t.Fatalf("the store has %s, which lacks %+v: %v", stored, e, err)
			}
		}
	}
}

// Of a new service and a move of the service network, whichever comes second must see the first.
func TestNoServiceIsLeftOutsideTheServiceNetwork(t *testing.T) {
	store := etcdtest.Start(t, network)
	catalog := services.New(store.Store)
	for round := range 100 {
		var writers sync.WaitGroup
		writers.Go(func() {
			e := NetworkEdit{Ranges: Ranges{Services: prefixes(fmt.Sprintf("10.%d.0.0/16", 100+round))}}
			_, err := SetNetwork(t.Context(), store.Store, nil, e, false)
			if err != nil && !strings.Contains(err.Error(), "has no place for") {
				t.Error(err)
			}
		})
		made, err := catalog.Create(t.Context(), svc.Draft{Service: svc.Service{Name: "web", Ports: []svc.Port{{Port: 80}}}})
		writers.Wait()
		if err != nil {
			t.Fatal(err)
		}
		text, _ := leases.New(store.Store).Config(t.Context())
		config, err := subnet.ParseConfig(text)
		if err != nil || !config.ServiceNetworks()[0].Contains(made.Service.ClusterIPs[0]) {
			t.Fatalf("the service has %s, and the config is %s: %v", made.Service.ClusterIPs, text, err)
		}
		if err := catalog.Delete(t.Context(), "web"); err != nil {
			t.Fatal(err)
		}
	}
}
