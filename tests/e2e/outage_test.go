package e2e

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/subnet"
	leases "twill/subnet/etcd"
	"twill/svc"
)

// A duo is two nodes with a pod each, and a service for the second pod.
type duo struct {
	*labtest.Bed
	client, server *lab.Pod
	service        svc.Service
}

func newDuo(t *testing.T, o lab.Options) *duo {
	t.Helper()
	b := labtest.New(t, 2, o)
	d := &duo{Bed: b, client: labtest.Pod(t, b.Nodes[0], "client"), server: labtest.Pod(t, b.Nodes[1], "server")}
	d.service = b.Apply(t, labtest.Web("web", d.server.Host))
	return d
}

func (d *duo) web(protocol svc.Protocol) svc.Frontend {
	return lab.At(protocol, d.service.ClusterIPs[0], 80)
}

// works waits until the pods reach each other, and the client the service.
func (d *duo) works(t *testing.T) {
	t.Helper()
	labtest.ReachPod(t, d.client.Host, d.server.Host)
	labtest.ReachPod(t, d.server.Host, d.client.Host)
	labtest.Reach(t, d.client.Host, d.web(svc.TCP))
}

// keepAsking repeats requests until the returned function is called, which reports any failure.
func keepAsking(t *testing.T, asks ...func() error) (stop func()) {
	var (
		stopped atomic.Bool
		wg      sync.WaitGroup
	)
	for _, ask := range asks {
		wg.Go(func() {
			for count := 0; count < 10 || !stopped.Load(); count++ {
				if err := ask(); err != nil {
					t.Errorf("request %d: %v", count, err)
					return
				}
				time.Sleep(labtest.Scaled(2 * time.Millisecond))
			}
		})
	}
	return func() { stopped.Store(true); wg.Wait() }
}

func on(conn *lab.Conn) func() error {
	return func() error {
		_, err := conn.Ask(0)
		return err
	}
}

// A datagram is never sent again, so a UDP flow whose every request is answered has lost no packet.
func TestKillAndRestart(t *testing.T) {
	for _, engine := range []string{"nftables", "ipvs"} {
		for _, backend := range []subnet.BackendType{subnet.VXLAN, subnet.HostGW, subnet.UDP} {
			t.Run(fmt.Sprintf("%s/%s", engine, backend), func(t *testing.T) {
				labtest.NeedEngine(t, engine)
				if backend != subnet.VXLAN {
					labtest.Costly(t)
				}
				o := labtest.On(engine, lab.Dual)
				o.Backend = lab.BackendOf(backend)
				d := newDuo(t, o)
				var asks []func() error
				for i, addr := range d.server.Addrs {
					for _, to := range []svc.Frontend{lab.At(svc.TCP, addr, labtest.EchoPort), lab.At(svc.TCP, d.service.ClusterIPs[i], 80)} {
						asks = append(asks, on(labtest.Dial(t, d.client.Host, to)))
						if to.Protocol = svc.UDP; backend != subnet.UDP {
							asks = append(asks, on(labtest.Dial(t, d.client.Host, to)))
						}
					}
				}
				defer keepAsking(t, append(asks, func() error {
					_, err := d.client.Ask(d.web(svc.TCP), labtest.Patience())
					return err
				})...)()
				for _, n := range d.Nodes {
					n.Kill()
					time.Sleep(labtest.Glance())
					labtest.Start(t, n)
					labtest.Check(t, n.Stop())
					labtest.Start(t, n)
				}
			})
		}
	}
}

func TestStoreOutage(t *testing.T) {
	for _, tc := range []struct {
		engine  string
		backend subnet.BackendType
	}{{"nftables", subnet.VXLAN}, {"nftables", subnet.HostGW}, {"userspace", subnet.UDP}, {"ipvs", subnet.VXLAN}} {
		t.Run(fmt.Sprintf("%s/%s", tc.engine, tc.backend), func(t *testing.T) {
			labtest.NeedEngine(t, tc.engine)
			t.Parallel()
			o := labtest.On(tc.engine, lab.Dual)
			o.Backend = lab.BackendOf(tc.backend)
			d := newDuo(t, o)
			node := d.Nodes[0]
			subnets := labtest.Ready(t, node).Subnets
			checked := labtest.Web("checked")
			checked.ExternalPolicy, checked.HealthCheckNodePort = svc.Local, 30000
			d.Apply(t, checked)

			stop := keepAsking(t, on(labtest.Dial(t, d.client.Host, d.web(svc.TCP))), on(labtest.Dial(t, d.client.Host, d.web(svc.UDP))))
			d.StopEtcd()
			if !labtest.Problem(t, node, "etcd at").Ready {
				t.Error("the node is not ready while the store is down")
			}
			labtest.ReachPod(t, labtest.Pod(t, node, "during").Host, d.server.Host)
			stop()

			labtest.Check(t, node.Stop())
			labtest.Start(t, node)
			d.works(t)
			labtest.Contains(t, labtest.Get(t, d.Router, netip.AddrPortFrom(node.Addrs[0], 30000), "/"), `"name":"checked"`)

			labtest.Check(t, node.Reboot(1))
			if got := labtest.Start(t, node).Subnets; !slices.Equal(got, subnets) {
				t.Fatalf("after a reboot without the store: %v, want %v", got, subnets)
			}
			d.client = labtest.Pod(t, node, "after")
			d.works(t)

			labtest.Check(t, d.StartEtcd(labtest.Context(t)))
			labtest.Check(t, node.Await(labtest.Context(t), func(s lab.Status) bool { return len(s.Problems) == 0 }))
			labtest.Eventually(t, func() error { return d.Catalog.Delete(labtest.Context(t), "web") })
			labtest.Check(t, node.Await(labtest.Context(t), func(s lab.Status) bool { return s.Services == 2 }))
		})
	}
}

func TestWipedStore(t *testing.T) {
	labtest.NeedEngine(t, "nftables")
	for name, wipe := range map[string]func(*testing.T, *duo) error{
		"data lost": func(t *testing.T, d *duo) error { return errors.Join(d.WipeEtcd(), d.StartEtcd(labtest.Context(t))) },
		"keys deleted": func(t *testing.T, d *duo) error {
			_, err := d.Store.Txn(labtest.Context(t), nil, clientv3.OpDelete("/", clientv3.WithPrefix()))
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d := newDuo(t, lab.Options{})
			registry := leases.New(d.Store)
			before, _, err := registry.Census(labtest.Context(t))
			labtest.Check(t, err)
			stop := keepAsking(t, func() error {
				_, err := d.client.Ask(d.web(svc.UDP), labtest.Patience())
				return err
			})
			labtest.Check(t, wipe(t, d))
			labtest.Problem(t, d.Nodes[0], "no network config")
			labtest.Eventually(t, func() error {
				after, _, err := registry.Census(labtest.Context(t))
				if !slices.EqualFunc(before, after, func(a, b subnet.Lease) bool { return a.ID == b.ID && a.Key() == b.Key() }) {
					return errors.Join(fmt.Errorf("the leases are %v, want %v", after, before), err)
				}
				return nil
			})
			stop()
			labtest.Twill(t, d.Nodes[0], "network", "set", string(d.NetworkConfig()))
			labtest.Check(t, d.Machine(t).Start())
			labtest.Check(t, d.AwaitMesh(labtest.Context(t)))
			labtest.ReachPod(t, labtest.Pod(t, d.Nodes[2], "newcomer").Host, d.server.Host)
		})
	}
}

// A node whose lease key has expired keeps its subnet, by its owner record.
func TestLongAbsence(t *testing.T) {
	labtest.NeedEngine(t, "nftables")
	t.Parallel()
	d := newDuo(t, lab.Options{Flags: []string{"--subnet-lease-ttl", "5s"}})
	absent := d.Nodes[0]
	own := labtest.Ready(t, absent).Subnets[0]
	absent.Kill()
	labtest.Eventually(t, func() error {
		response, err := d.Store.Txn(labtest.Context(t), nil, clientv3.OpGet(d.Store.Keys.Leases(), clientv3.WithPrefix()))
		if err == nil && len(response.Responses[0].GetResponseRange().Kvs) != 1 {
			return errors.New("want the lease key of the running node alone")
		}
		return err
	})
	if got := labtest.Start(t, d.Machine(t)).Subnets[0]; got == own {
		t.Fatalf("a newcomer was given %s", got)
	}
	labtest.Check(t, d.Nodes[2].Await(labtest.Context(t), func(s lab.Status) bool { return s.Peers == 2 }))
	d.works(t)
	if got := labtest.Start(t, absent).Subnets[0]; got != own {
		t.Fatalf("it came back with %s, want %s", got, own)
	}
}
