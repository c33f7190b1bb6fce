package etcd

import (
	"errors"
	"strings"
	"testing"

	"twill/internal/control/store"
	"twill/internal/lab/etcdtest"
	"twill/internal/policy"
)

const network = `{"Network": "10.244.0.0/16"}`

func record(support string) string {
	return `{"version":1,"id":"n","node":"one","policy":"` + support + `","blocks":[{"subnet":"10.244.1.0/24","publicIP":"192.0.2.1"}]}`
}

func TestWhatANodePublishedBeforeADowngradeIsIgnored(t *testing.T) {
	e := etcdtest.Start(t, network)
	e.Put(t, e.Keys.Pods()+"n/veth0", `{"version":1,"addresses":["10.244.1.2"]}`)
	for support, want := range map[string]int{"on": 1, "": 0} {
		e.Put(t, e.Keys.Nodes()+"n", record(support))
		if inventory, err := New(e.Store).Inventory(t.Context()); err != nil || inventory.Pods.Len() != want {
			t.Errorf("with the support %q: %v, %v", support, inventory.Pods.All(), err)
		}
	}
}

func TestAHugePodHurtsOnlyItself(t *testing.T) {
	e := etcdtest.Start(t, network)
	huge := Pod{Labels: map[string]string{"a": strings.Repeat("a", 2*store.MaxBytes)}}
	err := New(e.Store).Publish(t.Context(), "n", map[string]Pod{"veth0": huge, "veth1": {}}, 0)
	if keys := e.Dump(t, e.Keys.Pods()); !errors.Is(err, ErrTooLarge) || len(keys) != 2 || keys[e.Keys.Pods()+"n/veth1"] == "" {
		t.Errorf("got %v, and the keys %v", err, keys)
	}
}

func FuzzStoredValues(f *testing.F) {
	f.Add(`{"version":1,"addresses":["10.244.1.2"],"labels":{"port.dns":"53.udp","port.web":"80"}}`)
	f.Add(`{"version":1,"namespace":"x","name":"p","networkPolicy":{"ingress":[{}]}}`)
	f.Fuzz(func(t *testing.T, value string) {
		if pod, err := decodePod([]byte(value)); err == nil {
			for _, port := range pod.Ports {
				if port.Name == "" || port.Number == 0 {
					t.Errorf("the port %+v", port)
				}
			}
		}
		id := policy.ID{Namespace: "x", Name: "p"}
		if d, err := decodePolicy(id, []byte(value)); err == nil {
			if p, _ := d.Policy(); p.ID != id || p.Tier != policy.Namespaced {
				t.Errorf("the policy %+v", p)
			}
		}
	})
}
