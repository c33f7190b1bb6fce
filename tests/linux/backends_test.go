package linux

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"twill/backend"
	"twill/internal/lab/labtest"
	"twill/internal/linux/bridge"
	"twill/internal/linux/kernel"
	"twill/internal/linux/peerroutes"
	"twill/internal/linux/wgdevice"
	"twill/internal/node/backends"
	"twill/internal/node/layout"
	"twill/internal/reconcile/repair"
	"twill/subnet"
)

var self = subnet.Lease{Blocks: []subnet.Block{{Subnet: prefix("10.244.1.0/24"), PublicIP: address("192.0.2.1")}}}

func keyOf(n int) string {
	return base64.StdEncoding.EncodeToString(slices.Repeat([]byte{byte(n)}, subnet.KeySize))
}

// peer has the data of every backend.
func peer(n int) subnet.Block {
	return subnet.Block{
		Subnet:      prefix(fmt.Sprintf("10.244.%d.0/24", n)),
		PublicIP:    address(fmt.Sprint("192.0.2.", n)),
		BackendData: fmt.Appendf(nil, `{"VtepMAC":"02:00:00:00:00:%02x","PublicKey":%q}`, n, keyOf(n)),
	}
}

var peers = []subnet.Block{peer(2), peer(3)}

func (m machine) options(kind string, r *referee) backend.Options {
	switch kind {
	case "udp", "wireguard":
		labtest.NeedTUN(m.t)
	case "ipip":
		if m.sh("ip link add trial type ipip local 192.0.2.9 2>&1 && ip link del trial || true") != "" {
			labtest.Skip(m.t, labtest.Modules, "the kernel has no ipip")
		}
	}
	network, err := subnet.ParseConfig(fmt.Appendf(nil, `{"Network":"10.244.0.0/16","Backend":{"Type":%q}}`, kind))
	labtest.Check(m.t, err)
	uplink := backend.Uplink{Name: "eth0", MTU: 1500, Addr: address("192.0.2.1"), PublicIP: address("192.0.2.1")}
	m.must(func() error {
		link, err := kernel.FindLink("eth0")
		uplink.Index = link.Attrs().Index
		return err
	})
	return backend.Options{
		Network:  network,
		Underlay: backend.Underlay{subnet.IPv4: uplink},
		Log:      slog.New(slog.DiscardHandler),
		Witness:  r.allows,
		Paths:    layout.Paths{StateDir: m.t.TempDir()},
	}
}

// start returns a backend that has had its first Sync.
func (m machine) start(o backend.Options) (b backend.Backend) {
	m.must(func() (err error) {
		if b, err = backends.New(o); err != nil {
			return err
		}
		return b.Sync(self, peers)
	})
	return b
}

func (m machine) routes() string { return m.sh("ip route show proto 116") }

func TestTheCallersTableHoldsWhatTheBackendsOwnWould(t *testing.T) {
	for _, kind := range []string{"vxlan", "host-gw", "udp", "wireguard", "ipip"} {
		t.Run(kind, func(t *testing.T) {
			alone, m := newMachine(t), newMachine(t)
			own := alone.start(alone.options(kind, new(referee)))
			alone.must(func() error { return own.Update(peers[:1], []subnet.Block{peer(4)}) })

			o := m.options(kind, new(referee))
			bare := o
			bare.CallerRoutes, bare.Network = true, subnet.Config{Backend: o.Network.Backend}
			b := m.start(bare)
			m.must(func() error { return b.Update(peers[:1], []subnet.Block{peer(4)}) })
			if got := m.routes(); got != "" {
				t.Errorf("the backend has written routes:\n%s", got)
			}
			m.must(func() error {
				return peerroutes.New(o, b.(backend.Router).Route).Sync([]subnet.Block{peer(3), peer(4)})
			})
			labtest.Contains(t, m.routes(), "10.244.3.0/24", "10.244.4.0/24", "unreachable 10.244.0.0/16")
			if got, want := m.routes(), alone.routes(); got != want {
				t.Errorf("the routes are\n%s\nwant\n%s", got, want)
			}
		})
	}
}

func TestARefusedObjectIsLeftAndTheOthersAreRepaired(t *testing.T) {
	m, r := newMachine(t), new(referee)
	b := m.start(m.options("vxlan", r))
	pass := func() error { return b.Sync(self, peers) }
	state := func() []string {
		return strings.Split(m.sh(`ip -br link show flannel.1; ip -o link show flannel.1 | grep -o 'mtu [0-9]*'
			ip -4 -br address show flannel.1; ip route; ip neigh show dev flannel.1 nud permanent | sort
			bridge fdb show dev flannel.1 | grep dst | sort`), "\n")
	}
	whole := state()
	damages := map[string]string{
		"device flannel.1":                         "ip link set flannel.1 mtu 1300",
		"address 10.9.9.9/32 on flannel.1":         "ip address add 10.9.9.9/32 dev flannel.1",
		"route 10.244.2.0/24":                      "ip route del 10.244.2.0/24",
		"route 10.244.3.0/24":                      "ip route del 10.244.3.0/24",
		"route 10.244.9.0/24":                      "ip route add 10.244.9.0/24 dev eth0 proto 116",
		"neighbour 10.244.2.0 on flannel.1":        "ip neigh del 10.244.2.0 dev flannel.1",
		"neighbour 02:00:00:00:00:03 on flannel.1": "bridge fdb del 02:00:00:00:00:03 dev flannel.1 dst 192.0.2.3",
	}
	for refused, damage := range damages {
		m.sh(damage)
		want := state()
		var all []string
		for object, other := range damages {
			all = append(all, object)
			if object != refused {
				m.sh(other)
			}
		}
		*r = referee{refused: []string{refused}}
		m.must(pass)
		r.wantAsked(t, all...)
		if err := labtest.Differences(want, state()); err != nil {
			t.Errorf("with %s refused: %v", refused, err)
		}
		r.refused = nil
		m.must(pass)
		r.wantAsked(t, refused)
		labtest.Check(t, labtest.Differences(whole, state()))
	}
}

func TestAHeldTunnelStaysAwayAndItsPeersUnreachable(t *testing.T) {
	for _, kind := range []string{"vxlan", "udp", "wireguard", "ipip"} {
		for _, damage := range []string{"ip link del $dev", "ip link set $dev down"} {
			t.Run(kind+" "+damage, func(t *testing.T) {
				m, r := newMachine(t), new(referee)
				o := m.options(kind, r)
				b, device := m.start(o), layout.Tunnel(o.Network.Backend, subnet.IPv4)
				whole := m.routes()
				m.sh("dev=" + device + "; " + damage)
				damaged := m.sh("ip -br link")
				*r = referee{refused: []string{"device " + device}}
				err := m.Do(func() error { return b.Sync(self, peers) })
				if !errors.Is(err, repair.ErrHeld) || errors.Is(err, backend.ErrSomePeers) {
					t.Errorf("Sync returned %v, want only ErrHeld", err)
				}
				labtest.Refused(t, err, device)
				r.wantAsked(t, "device "+device)
				if route, err := b.(backend.Router).Route(peers[0]); err == nil {
					t.Errorf("the peer has the route %+v", route)
				}
				if got := m.sh("ip -br link"); got != damaged {
					t.Errorf("the links are\n%s\nwant\n%s", got, damaged)
				}
				r.refused = nil
				m.must(func() error { return b.Sync(self, peers) })
				if got := m.routes(); got != whole {
					t.Errorf("the routes are\n%s\nwant\n%s", got, whole)
				}
				if asked := slices.Sorted(slices.Values(r.asked)); len(slices.Compact(asked)) != len(r.asked) {
					t.Errorf("the witness was asked twice: %q", r.asked)
				}
			})
		}
	}
}

func TestARefusedWireGuardPeerIsLeftAndTheOthersAreRepaired(t *testing.T) {
	m, r := newMachine(t), new(referee)
	if !labtest.HasKernelWireGuard(t) {
		labtest.Skip(t, labtest.Modules, "the kernel has no WireGuard")
	}
	b := m.start(m.options("wireguard", r))
	m.must(func() error { return wgdevice.Write("flannel-wg", wgtypes.Config{ReplacePeers: true}) })
	*r = referee{refused: []string{"neighbour " + keyOf(2) + " on flannel-wg"}}
	m.must(func() error { return b.Sync(self, peers) })
	r.wantAsked(t, r.refused[0], "neighbour "+keyOf(3)+" on flannel-wg")
	m.must(func() error {
		device, err := wgdevice.Read("flannel-wg")
		if err == nil && (len(device.Peers) != 1 || device.Peers[0].PublicKey.String() != keyOf(3)) {
			t.Errorf("the peers are %+v, want only %s", device.Peers, keyOf(3))
		}
		return err
	})
}

func TestAFailedPeerHasNoRouteAndIsRetriedAlone(t *testing.T) {
	m := newMachine(t)
	o := m.options("host-gw", new(referee))
	m.start(o)
	var asked []netip.Prefix
	broken := true
	table := peerroutes.New(o, func(p subnet.Block) (backend.Route, error) {
		asked = append(asked, p.Subnet)
		if broken && p.Equal(peer(2)) {
			return backend.Route{Link: 999}, nil
		}
		return peerroutes.Direct(o, p)
	})
	if err := m.Do(func() error { return table.Sync(peers) }); !errors.Is(err, backend.ErrSomePeers) {
		t.Errorf("Sync returned %v, want ErrSomePeers", err)
	}
	if got := m.routes(); strings.Contains(got, "10.244.2.0") || !strings.Contains(got, "10.244.3.0") {
		t.Errorf("the routes are\n%s\nwant the earlier one to the failed peer gone, and the other kept", got)
	}
	m.must(func() error { return table.Update(nil, []subnet.Block{peer(4)}) })
	asked = nil
	labtest.Refused(t, m.Do(table.Retry), "10.244.2.0/24")
	broken = false
	m.must(table.Retry)
	m.must(table.Retry)
	if want := []netip.Prefix{peer(2).Subnet, peer(2).Subnet}; !slices.Equal(asked, want) {
		t.Errorf("three retries attempted %v, want %v", asked, want)
	}
	labtest.Contains(t, m.routes(), "10.244.2.0/24 via 192.0.2.2", "10.244.4.0/24")
}

func TestTheBridgeAndEachPortAreHeldOneByOne(t *testing.T) {
	m, r := newMachine(t), &referee{refused: []string{"device cni0"}}
	ensure := func() error {
		_, err := bridge.Ensure(self.Subnets(), 1400, r.allows)
		return err
	}
	if err := m.Do(ensure); !errors.Is(err, repair.ErrHeld) || strings.Contains(m.sh("ip link"), "cni0") {
		t.Errorf("Ensure returned %v, want ErrHeld and no bridge", err)
	}
	*r = referee{refused: []string{"port one"}}
	m.must(ensure)
	r.wantAsked(t, "device cni0", "address 10.244.1.1/24 on cni0")
	m.sh("ip link add one type veth peer two; ip link set one alias a; ip link set two alias b")
	m.must(func() error { return bridge.KeepPorts([]string{"one", "two"}, r.allows) })
	r.wantAsked(t, "port one", "port two")
	if got := m.sh("ip -br link show master cni0 | cut -d@ -f1"); got != "two" {
		t.Errorf("the ports are %q, want two", got)
	}
}

func TestRunLeavesADeletedTunnelToSync(t *testing.T) {
	m, r := newMachine(t), new(referee)
	b := m.start(m.options("udp", r))
	m.sh("ip link del flannel0")
	ctx, cancel := context.WithCancel(context.Background())
	var wg sync.WaitGroup
	defer wg.Wait()
	defer cancel()
	wg.Go(func() {
		if err := m.Do(func() error { return b.Run(ctx) }); err != nil {
			t.Error(err)
		}
	})
	time.Sleep(labtest.Glance())
	if links := m.sh("ip -br link"); strings.Contains(links, "flannel0") {
		t.Errorf("Run has made the device without asking:\n%s", links)
	}
	m.must(func() error { return b.Sync(self, peers) })
	labtest.Eventually(t, func() error {
		if link := m.sh("ip -br link show flannel0"); !strings.Contains(link, "LOWER_UP") {
			return fmt.Errorf("Run has not opened the device: %s", link)
		}
		return nil
	})
}
