package kubernetes

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/subnet"
	"twill/svc"
)

// A probe is one request, in words that mean the same in any cluster.
type probe struct {
	kind, endpoint, client, address string
	protocol                        svc.Protocol
	family                          subnet.Family
}

// mustBeServed picks the probes that show that the two clusters do not merely fail alike.
func (p probe) mustBeServed() bool {
	// The node's server answers its own pods from the bridge's address, which they did not ask, under either proxy.
	lost := p.endpoint == "node-1" && p.protocol == svc.UDP && (p.client == "pod-1" || p.client == "server-1")
	return p.kind == "plain" && !lost
}

// kinds has each kind of Service, as a change to one that has every sort of address and one ready endpoint.
var kinds = map[string]func(*world, *svc.Service){
	"plain":          func(*world, *svc.Service) {},
	"external-local": func(_ *world, s *svc.Service) { s.ExternalPolicy = svc.Local },
	"internal-local": func(_ *world, s *svc.Service) { s.InternalPolicy = svc.Local },
	"affinity":       func(_ *world, s *svc.Service) { s.AffinitySeconds = 60 },
	"source-ranges": func(w *world, s *svc.Service) {
		for _, addr := range w.hosts["outside-1"].Addrs {
			s.SourceRanges = append(s.SourceRanges, netip.PrefixFrom(addr, addr.BitLen()))
		}
	},
	"terminating": func(_ *world, s *svc.Service) { setState(s, svc.Terminating) },
	"unready":     func(_ *world, s *svc.Service) { setState(s, svc.Unready) },
	"empty":       func(_ *world, s *svc.Service) { s.Endpoints = nil },
}

func setState(s *svc.Service, state svc.State) {
	for i := range s.Endpoints {
		s.Endpoints[i].State = state
	}
}

// A number in a name is that of the node that the host is on, or sends through.
var (
	endpoints = []string{"server-1", "node-1", "external"}
	clients   = []string{"server-1", "pod-1", "pod-2", "node-1", "node-2", "outside-1", "outside-2"}
)

// A world is a cluster of two nodes with a Service of each kind for each endpoint.
type world struct {
	*labtest.Bed
	hosts map[string]*lab.Host
	// names says whose each address is.
	names   map[netip.Addr]string
	targets map[probe]svc.Frontend
}

// newWorld has kube-proxy serve the Services if the engine is "off". Twill is the pod network in either case.
func newWorld(t *testing.T, engine string) *world {
	w := &world{
		Bed:     labtest.EmptyKube(t, labtest.On(engine, lab.Dual, "--ip-masq")),
		hosts:   map[string]*lab.Host{},
		names:   map[netip.Addr]string{},
		targets: map[probe]svc.Frontend{},
	}
	for _, number := range []string{"1", "2"} {
		n := w.Machine(t)
		labtest.Start(t, n)
		if engine == "off" {
			w.Kube.StartKubeProxy(t, n, "nftables")
		}
		w.hosts["node-"+number], w.hosts["pod-"+number] = n.Host, labtest.Pod(t, n, "pod-"+number).Host
		for _, p := range w.Kube.PodCIDRs(n) {
			w.names[p.Masked().Addr()], w.names[p.Masked().Addr().Next()] = "tunnel-"+number, "bridge-"+number
		}
	}
	labtest.Check(t, w.AwaitMesh(labtest.Context(t)))
	w.hosts["server-1"] = labtest.Pod(t, w.Nodes[0], "server-1").Host
	for i, name := range []string{"outside-1", "outside-2", "external"} {
		h, err := w.AddOutsider(name, 101+i)
		labtest.Check(t, err)
		w.hosts[name] = h
	}
	labtest.Serve(t, w.hosts["external"], labtest.EchoPort)
	// The node's server is bound to no address, as most are, so the kernel chooses the source of its UDP answers.
	wildcard := &lab.Host{Namespace: w.Nodes[0].Namespace, Name: w.Nodes[0].Name, Addrs: []netip.Addr{netip.IPv6Unspecified()}}
	labtest.Serve(t, wildcard, labtest.EchoPort)
	t.Cleanup(wildcard.Silence)
	for name, h := range w.hosts {
		for _, addr := range h.Addrs {
			w.names[addr] = name
		}
	}
	number := 0
	for _, kind := range slices.Sorted(maps.Keys(kinds)) {
		for _, endpoint := range endpoints {
			if number++; endpoint == endpoints[0] || kind != "empty" && kind != "unready" {
				w.addService(t, kind, endpoint, number)
			}
		}
	}
	w.Settle(t)
	return w
}

func (w *world) addService(t *testing.T, kind, endpoint string, number int) {
	s, port := labtest.Web(kind+"-"+endpoint, w.hosts[endpoint]), uint16(nodePort+number)
	s.ExternalIPs = w.Stack.Pick(fmt.Sprint("203.0.113.", number), fmt.Sprint("2001:db8:e::", number))
	s.LoadBalancerIPs = w.Stack.Pick(fmt.Sprint("198.51.100.", number), fmt.Sprint("2001:db8:b::", number))
	s.Ports[0].NodePort, s.Ports[1].NodePort = port, port
	kinds[kind](w, &s)
	s = w.Put(t, s)
	for _, addr := range slices.Concat(s.ClusterIPs, s.ExternalIPs, s.LoadBalancerIPs) {
		labtest.Check(t, w.hosts["outside-1"].Route(addr, w.hosts["node-1"]))
		labtest.Check(t, w.hosts["outside-2"].Route(addr, w.hosts["node-2"]))
	}
	add := func(address string, addrs []netip.Addr, port uint16) {
		for _, addr := range addrs {
			for _, client := range clients {
				for _, protocol := range []svc.Protocol{svc.TCP, svc.UDP} {
					p := probe{kind, endpoint, client, address, protocol, subnet.FamilyOf(addr)}
					w.targets[p] = lab.At(protocol, addr, port)
				}
			}
		}
	}
	add("cluster-ip", s.ClusterIPs, 80)
	add("external-ip", s.ExternalIPs, 80)
	add("balancer-ip", s.LoadBalancerIPs, 80)
	add("node-port-1", w.hosts["node-1"].Addrs, port)
	add("node-port-2", w.hosts["node-2"].Addrs, port)
}

// The outcomes of a probe that no endpoint answers.
const (
	refused = "refused"
	silent  = "silent"
)

// send returns each probe's outcome. That of an answer is the source address that the endpoint saw: "client" for
// the client's own, and otherwise its name.
func (w *world) send(probes []probe, patience time.Duration) map[probe]string {
	var (
		g        errgroup.Group
		mu       sync.Mutex
		outcomes = map[probe]string{}
	)
	g.SetLimit(200 / labtest.Slowdown())
	for _, p := range probes {
		g.Go(func() error {
			answer, err := w.hosts[p.client].Ask(w.targets[p], patience)
			outcome := w.names[answer.Client]
			switch {
			// A datagram that its own node rejects fails as it is sent.
			case errors.Is(err, syscall.ECONNREFUSED), errors.Is(err, syscall.EPERM):
				outcome = refused
			case err != nil:
				outcome = silent
			case answer.Server != w.hosts[p.endpoint].Name || outcome == "":
				outcome = fmt.Sprintf("%s-saw-%s", answer.Server, answer.Client)
			case outcome == p.client:
				outcome = "client"
			}
			mu.Lock()
			defer mu.Unlock()
			outcomes[p] = outcome
			return nil
		})
	}
	_ = g.Wait() // A failure is an outcome.
	return outcomes
}

func TestDifferentialAgainstKubeProxy(t *testing.T) {
	for _, engine := range []string{"nftables", "ipvs"} {
		t.Run(engine, func(t *testing.T) {
			labtest.NeedEngine(t, engine)
			table := readDifferences(t)
			reference, ours := newWorld(t, "off"), newWorld(t, engine)
			all := slices.Collect(maps.Keys(ours.targets))
			want, got := map[probe]string{}, map[probe]string{}
			// A busy machine makes a probe silent, so those that differ are sent again. The longer wait is also for
			// an ICMPv6 refusal, which a client may heed only at its second SYN.
			differing := all
			for _, glances := range []time.Duration{2, 12, 12, 12} {
				patience := glances * labtest.Glance()
				var wg sync.WaitGroup
				wg.Go(func() { maps.Copy(want, reference.send(differing, patience)) })
				maps.Copy(got, ours.send(differing, patience))
				wg.Wait()
				differing = slices.DeleteFunc(slices.Clone(differing), func(p probe) bool {
					return want[p] == got[p] && (want[p] != silent || !p.mustBeServed())
				})
			}

			unlisted, used := map[string][]string{}, map[int]bool{}
			for _, p := range differing {
				row := slices.IndexFunc(table, func(d difference) bool { return d.covers(engine, p, want[p], got[p]) })
				used[row] = true
				if row < 0 {
					line := fmt.Sprintf("%s at %s, from %s to %s: kube-proxy %s, twill %s", p.kind, p.endpoint, p.client, p.address, want[p], got[p])
					unlisted[line] = append(unlisted[line], fmt.Sprint(p.protocol, "/", p.family))
				}
			}
			for _, line := range slices.Sorted(maps.Keys(unlisted)) {
				t.Errorf("not in the table: %s (%s)", line, strings.Join(slices.Sorted(slices.Values(unlisted[line])), " "))
			}
			// The rows were all seen on nftables, so one that covers nothing there is out of date.
			for i, d := range table {
				if engine == "nftables" && d.engines.has(engine) && !used[i] {
					t.Errorf("no probe shows the table's row %s", d.line)
				}
			}
			for _, p := range all {
				if p.mustBeServed() && (want[p] == silent || want[p] == refused) {
					t.Errorf("the reference does not work: %v is %s", p, want[p])
				}
			}
			t.Logf("%d of %d probes differ", len(differing), len(all))
		})
	}
}
