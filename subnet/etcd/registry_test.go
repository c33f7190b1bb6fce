package etcd

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"twill/internal/lab/etcdtest"
	"twill/internal/node/statefile"
	"twill/subnet"
)

const (
	ipv4 = `{"Network":"10.244.0.0/16","Backend":{"Type":"vxlan"}}`
	dual = `{"Network":"10.244.0.0/16","EnableIPv6":true,"IPv6Network":"fd00:10:244::/56","Backend":{"Type":"vxlan"}}`
	ipv6 = `{"EnableIPv4":false,"EnableIPv6":true,"IPv6Network":"fd00:10:244::/56","Backend":{"Type":"vxlan"}}`
)

type fixture struct {
	*etcdtest.Etcd
	config subnet.Config
}

func start(t *testing.T, network string) fixture {
	t.Helper()
	config, err := subnet.ParseConfig([]byte(network))
	if err != nil {
		t.Fatal(err)
	}
	return fixture{etcdtest.Start(t, network), config}
}

// request returns the claim of a node at the address with a number.
func (f fixture) request(id string, number int) subnet.Claim {
	l := subnet.Lease{ID: subnet.NodeID(id), Node: id, Backend: f.config.Backend.Type}
	for _, r := range f.config.Ranges {
		format := map[subnet.Family]string{subnet.IPv4: "192.0.2.%d", subnet.IPv6: "2001:db8::%d"}[r.Family()]
		l.Blocks = append(l.Blocks, subnet.Block{PublicIP: netip.MustParseAddr(fmt.Sprintf(format, number)), BackendData: json.RawMessage(`{"VNI":1}`)})
	}
	return subnet.Claim{Lease: l}
}

func (f fixture) claim(t *testing.T, c subnet.Claim) (*Holding, error) {
	return New(f.Store).Claim(t.Context(), f.config, c, LeaseTTL)
}

func (f fixture) mustGet(t *testing.T, c subnet.Claim, want string) *Holding {
	t.Helper()
	h, err := f.claim(t, c)
	if err != nil || h.Lease.Key().String() != want {
		t.Fatalf("claim of %s: %+v, %v; want %s", c.Lease.ID, h, err, want)
	}
	return h
}

func TestTwoHundredNodesAtOnce(t *testing.T) {
	f := start(t, dual)
	var (
		wg      sync.WaitGroup
		holders sync.Map
	)
	for i := range 200 {
		wg.Go(func() {
			h, err := f.claim(t, f.request(fmt.Sprint("node", i), i+1))
			if err != nil {
				t.Error(err)
				return
			}
			for _, s := range h.Lease.Subnets() {
				if other, taken := holders.LoadOrStore(s, i); taken {
					t.Errorf("nodes %d and %d both have %s", i, other, s)
				}
			}
		})
	}
	wg.Wait()
	if leases, _, err := New(f.Store).Census(t.Context()); len(leases) != 200 {
		t.Errorf("%d leases, %v; want 200", len(leases), err)
	}
}

// These keys and values are released formats.
func TestWhatAClaimWrites(t *testing.T) {
	f := start(t, dual)
	registry := New(f.Store)
	registry.process = "p"
	if _, err := registry.Claim(t.Context(), f.config, f.request("a", 11), LeaseTTL); err != nil {
		t.Fatal(err)
	}
	want := map[string]string{
		"/test/config": dual,
		"/test/subnets/10.244.1.0-24&fd00:10:244:1::-64": `{"PublicIP":"192.0.2.11","PublicIPv6":"2001:db8::11","BackendType":"vxlan","BackendData":{"VNI":1},"BackendV6Data":{"VNI":1}}`,
		"/test/twill/live/a":                             `{"version":1,"process":"p"}`,
		"/test/twill/owners/10.244.1.0-24":               `{"version":1,"id":"a"}`,
		"/test/twill/owners/fd00:10:244:1::-64":          `{"version":1,"id":"a"}`,
		"/test/twill/nodes/a": `{"version":1,"id":"a","node":"a","backend":"vxlan","blocks":[{"subnet":"10.244.1.0/24","publicIP":"192.0.2.11","backendData":{"VNI":1}},` +
			`{"subnet":"fd00:10:244:1::/64","publicIP":"2001:db8::11","backendData":{"VNI":1}}]}`,
	}
	if diff := cmp.Diff(want, f.Dump(t, "/")); diff != "" {
		t.Error(diff)
	}
	if err := registry.Release(t.Context(), "a"); err != nil || len(f.Dump(t, "/")) != 1 {
		t.Errorf("after a release: %v, %v", f.Dump(t, "/"), err)
	}

	f = start(t, ipv6)
	f.mustGet(t, f.request("a", 11), "fd00:10:244:1::/64")
	if keys := f.Dump(t, "/test/subnets"); len(keys) > 0 {
		t.Errorf("an IPv6-only node wrote %v, which flanneld cannot parse", keys)
	}
}

func TestWhichSubnetANodeGets(t *testing.T) {
	f := start(t, ipv4)
	f.Put(t, f.Keys.Leases()+"10.244.1.0-24", `{"PublicIP":"192.0.2.1","PublicIPv6":null,"BackendType":"vxlan"}`)
	f.Put(t, f.Keys.Leases()+"10.244.2.0-23", `{"PublicIP":"192.0.2.2"}`)
	had := func(c subnet.Claim, p string, inUse bool) subnet.Claim {
		c.Lease.Blocks[0].Subnet, c.InUse = netip.MustParsePrefix(p), inUse
		return c
	}
	f.mustGet(t, f.request("fresh", 10), "10.244.4.0/24").Leave(t.Context())
	f.mustGet(t, f.request("fresh", 20), "10.244.4.0/24")
	f.mustGet(t, f.request("adopter", 1), "10.244.1.0/24")
	f.mustGet(t, had(f.request("returning", 30), "10.244.9.0/24", true), "10.244.9.0/24")
	f.mustGet(t, had(f.request("idle", 31), "10.244.9.0/24", false), "10.244.5.0/24")

	f.Put(t, f.Keys.Nodes()+"later", `{"version":2}`)
	for want, c := range map[string]subnet.Claim{
		`gives 10.244.9.0/24 to node "returning"`:                   had(f.request("busy", 32), "10.244.9.0/24", true),
		`is not among the network's subnets`:                        had(f.request("stray", 33), "10.9.9.0/24", true),
		`node "fresh" already has the public address 192.0.2.20`:    f.request("twin", 20),
		`node "fresh" at 192.0.2.20 runs with this node's identity`: f.request("fresh", 34),
		statefile.ErrNewer.Error():                                  f.request("later", 35),
	} {
		if _, err := f.claim(t, c); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("claim of %s: %v, want %q", c.Lease.ID, err, want)
		}
	}
}

func TestAnUnreadableRecordKeepsItsSubnet(t *testing.T) {
	for _, value := range []string{"junk", `{"version":2}`} {
		f := start(t, ipv6)
		f.mustGet(t, f.request("away", 1), "fd00:10:244:1::/64")
		f.Put(t, f.Keys.Nodes()+"away", value)
		f.mustGet(t, f.request("fresh", 2), "fd00:10:244:2::/64")
	}
}

func TestFullNetwork(t *testing.T) {
	f := start(t, `{"Network":"10.0.0.0/24","SubnetMax":"10.0.0.64"}`)
	f.mustGet(t, f.request("a", 1), "10.0.0.64/26")
	if _, err := f.claim(t, f.request("b", 2)); !errors.Is(err, subnet.ErrFull) {
		t.Errorf("got %v, want ErrFull", err)
	}
}

func TestHoldEndsWhenTheLeaseMustBeClaimedAgain(t *testing.T) {
	f := start(t, ipv4)
	h := f.mustGet(t, f.request("a", 1), "10.244.1.0/24")
	if err := h.Hold(t.Context(), time.Millisecond); err != nil {
		t.Errorf("when renewal is due: %v", err)
	}
	f.Put(t, f.Keys.Leases()+"10.244.1.0-24", `{"PublicIP":"192.0.2.9"}`)
	if err := h.Hold(t.Context(), time.Hour); err != nil {
		t.Errorf("when its key is overwritten: %v", err)
	}
}

// The values are as flanneld writes them.
func FuzzFlannelLease(f *testing.F) {
	f.Add("10.244.1.0-24", `{"PublicIP":"192.0.2.11","PublicIPv6":null}`)
	f.Add("10.244.1.0-24", `{"PublicIP":"192.0.2.11","PublicIPv6":null,"BackendType":"host-gw"}`)
	f.Add("10.244.1.0-24&fd00:10:244:1::-64", `{"PublicIP":"192.0.2.11","PublicIPv6":"2001:db8::11","BackendType":"vxlan",`+
		`"BackendData":{"VNI":1,"VtepMAC":"5a:11:22:33:44:55"},"BackendV6Data":{"VNI":1,"VtepMAC":"5a:66:77:88:99:aa"}}`)
	f.Fuzz(func(t *testing.T, name, value string) {
		l, err := decodeFlannel(name, []byte(value))
		if err != nil {
			return
		}
		name, _ = flannelName(l)
		encoded, err := encodeFlannel(l)
		again, failure := decodeFlannel(name, encoded)
		if err != nil || failure != nil || !reflect.DeepEqual(again.Subnets(), l.Subnets()) || again.Backend != l.Backend {
			t.Fatalf("%+v came back as %+v: %v, %v", l, again, err, failure)
		}
	})
}

func TestFlannelValuesAreWrittenAsRead(t *testing.T) {
	for _, value := range []string{
		`{"PublicIP":"192.0.2.11","PublicIPv6":null}`,
		`{"PublicIP":"192.0.2.11","PublicIPv6":null,"BackendType":"host-gw"}`,
		`{"PublicIP":"192.0.2.11","PublicIPv6":null,"BackendType":"vxlan","BackendData":{"VNI":1,"VtepMAC":"5a:11:22:33:44:55"}}`,
	} {
		l, err := decodeFlannel("10.244.1.0-24", []byte(value))
		if err != nil {
			t.Fatal(err)
		}
		if got, err := encodeFlannel(l); string(got) != value {
			t.Errorf("got %s, %v; want %s", got, err, value)
		}
	}
}
