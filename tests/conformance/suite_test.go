// Package conformance holds every service engine to what Kubernetes expects of kube-proxy, with
// real packets. docs/concepts/engines.md lists the cases from which the userspace engine is excused.
package conformance

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/subnet"
	"twill/svc"
)

func TestMain(m *testing.M) { labtest.Main(m) }

const (
	// otherPort is a second port on which every pod answers, and hostPort one on which nodes do.
	otherPort = 8081
	hostPort  = 8082
	// proxyHealthPort and proxyModePort are kube-proxy's.
	proxyHealthPort = 10256
	proxyModePort   = 10249
)

// A world is the cluster that one engine's cases share: node A in one zone, B and C in another, and
// the router R outside.
type world struct {
	*labtest.Bed
	engine             string
	A, B, C, R         *lab.Host
	a1, a2, b1, b2, c1 *lab.Host
	// crowd is an outside host that takes as many addresses as a case needs.
	crowd *lab.Host
	// serial makes each case's names, addresses and ports its own.
	serial atomic.Uint32
}

func newWorld(t *testing.T, engine string, flags ...string) *world {
	flags = append(flags, "--healthz-bind-address", fmt.Sprint("0.0.0.0:", proxyHealthPort), "--metrics-bind-address", fmt.Sprint("127.0.0.1:", proxyModePort))
	w := &world{Bed: labtest.Empty(t, labtest.On(engine, lab.Dual, flags...)), engine: engine}
	for _, zone := range []string{"east", "west", "west"} {
		n := w.Machine(t)
		if w.Kube != nil {
			w.Kube.Register(t, n, zone, w.Kube.PodCIDRs(n))
		} else {
			n.Flags = []string{"--zone", zone}
		}
		labtest.Check(t, n.Start())
		labtest.Serve(t, n.Host, hostPort)
	}
	labtest.Check(t, w.AwaitMesh(labtest.Context(t)))
	pod := func(node int, name string) *lab.Host {
		p := labtest.Pod(t, w.Nodes[node], name)
		labtest.Serve(t, p.Host, otherPort)
		return p.Host
	}
	w.A, w.B, w.C, w.R = w.Nodes[0].Host, w.Nodes[1].Host, w.Nodes[2].Host, w.Router
	w.a1, w.a2, w.b1, w.b2, w.c1 = pod(0, "a1"), pod(0, "a2"), pod(1, "b1"), pod(1, "b2"), pod(2, "c1")
	outsider, err := w.AddOutsider("crowd", 9)
	labtest.Check(t, err)
	w.crowd = outsider
	return w
}

// A trial is one case in one family and protocol.
type trial struct {
	*testing.T
	*world
	// family is any address of the family.
	family   netip.Addr
	protocol svc.Protocol
}

type testCase struct {
	name      string
	protocols []svc.Protocol
	run       func(c *trial)
}

var (
	both    = []svc.Protocol{svc.TCP, svc.UDP}
	tcpOnly = []svc.Protocol{svc.TCP}
	udpOnly = []svc.Protocol{svc.UDP}
)

// run tries each case in each family and protocol. Where that is dear, and the full matrix is not asked for, the families take turns.
func (w *world) run(t *testing.T, cases []testCase) {
	sampled := !labtest.FullMatrix() && (labtest.Slowdown() > 1 || w.Kube != nil || w.engine == "userspace")
	for i, tc := range cases {
		for j, family := range w.R.Addrs {
			for k, protocol := range tc.protocols {
				if sampled && (i+j+k)%2 != 0 {
					continue
				}
				t.Run(fmt.Sprintf("%s/%s/%s", tc.name, subnet.FamilyOf(family), protocol), func(t *testing.T) {
					t.Parallel()
					tc.run(&trial{t, w, family, protocol})
				})
			}
		}
	}
}

func TestConformance(t *testing.T) {
	labtest.Engines(t, func(t *testing.T, engine string) {
		newWorld(t, engine).run(t, slices.Concat(clusterIPCases, externalCases, policyCases, flowCases, schedulerCases, hostPortCases, safetyCases))
	})
}

// seesClients reports whether endpoints can see a client's own address, which a proxy hides.
func (w *world) seesClients() bool { return w.engine != "userspace" }

// unique returns an address that nothing else uses, from one of two ranges.
func (c *trial) unique(v4, v6 string) netip.Addr {
	n := c.serial.Add(1)
	if c.family.Is4() {
		return netip.MustParseAddr(fmt.Sprintf("%s.%d.%d", v4, 10+n/250, 1+n%250))
	}
	return netip.MustParseAddr(fmt.Sprintf("%s::%x", v6, 0x1000+n))
}

func (c *trial) uniquePort() uint16 { return uint16(30000 + c.serial.Add(1)) }

// outsideAddr returns an address for a service that no host has, and that R routes to a node.
func (c *trial) outsideAddr(via *lab.Host) netip.Addr {
	addr := c.unique("198.18", "2001:db8:1")
	labtest.Check(c, c.R.Route(addr, via))
	return addr
}

// service returns one that is not yet applied, with port 80 and a node port.
func (c *trial) service(hosts ...*lab.Host) *svc.Service {
	return &svc.Service{
		Name: fmt.Sprint("case-", c.serial.Add(1)), ClusterIPs: []netip.Addr{c.unique("10.96", "fd00:10:96")}, Endpoints: c.endpoints(hosts...),
		Ports: []svc.Port{{Protocol: c.protocol, Port: 80, TargetPort: labtest.EchoPort, NodePort: c.uniquePort()}},
	}
}

func (c *trial) endpoints(hosts ...*lab.Host) (endpoints []svc.Endpoint) {
	for _, h := range hosts {
		endpoints = append(endpoints, svc.Endpoint{Addr: h.Addr(c.family)})
	}
	return endpoints
}

func (c *trial) apply(s *svc.Service) *svc.Service {
	c.Helper()
	c.Apply(c, *s)
	return s
}

func (c *trial) delete(s *svc.Service) {
	c.Helper()
	c.Delete(c, s.Name)
	c.Settle(c)
}

func (c *trial) at(addr netip.Addr, port uint16) svc.Frontend { return lab.At(c.protocol, addr, port) }
func (c *trial) clusterIP(s *svc.Service) svc.Frontend        { return c.at(s.ClusterIPs[0], 80) }

func (c *trial) nodePort(s *svc.Service, node *lab.Host) svc.Frontend {
	return c.at(node.Addr(c.family), s.Ports[0].NodePort)
}

// sourcePorts keeps a UDP request from joining the flow of an earlier one.
var sourcePorts atomic.Uint32

func freshSource() netip.AddrPort {
	return netip.AddrPortFrom(netip.IPv6Unspecified(), uint16(11000+sourcePorts.Add(1)%19000))
}

func (c *trial) dial(from *lab.Host, to svc.Frontend, patience time.Duration) (*lab.Conn, error) {
	var source netip.AddrPort
	if to.Protocol == svc.UDP {
		source = freshSource()
	}
	return from.DialFrom(source, to, patience)
}

func (c *trial) try(from *lab.Host, to svc.Frontend, patience time.Duration) (lab.Answer, error) {
	conn, err := c.dial(from, to, patience)
	if err != nil {
		return lab.Answer{}, err
	}
	defer conn.Close()
	return conn.Ask(0)
}

func (c *trial) ask(from *lab.Host, to svc.Frontend) lab.Answer {
	c.Helper()
	answer, err := c.try(from, to, labtest.Patience())
	if err != nil {
		c.Fatalf("%s to %s: %v", from.Name, to, err)
	}
	return answer
}

// tally makes requests, and counts who answers.
func (c *trial) tally(from *lab.Host, to svc.Frontend, requests int) map[string]int {
	c.Helper()
	counts := map[string]int{}
	for range requests {
		counts[c.ask(from, to).Server]++
	}
	return counts
}

// reaches fails unless requests are answered by each of some hosts, and by no other.
func (c *trial) reaches(from *lab.Host, to svc.Frontend, want ...*lab.Host) {
	c.Helper()
	const most = 500
	least := max(12/labtest.Slowdown(), 3)
	seen := map[string]bool{}
	for i := 0; i < least || len(seen) < len(want); i++ {
		server := c.ask(from, to).Server
		if seen[server] = true; i == most || !slices.ContainsFunc(want, func(h *lab.Host) bool { return h.Name == server }) {
			var names []string
			for _, h := range want {
				names = append(names, h.Name)
			}
			c.Fatalf("%s to %s: answered by %v, want %v", from.Name, to, slices.Sorted(maps.Keys(seen)), names)
		}
	}
}

// seenAs fails unless an endpoint sees a client at an address.
func (c *trial) seenAs(from *lab.Host, to svc.Frontend, want netip.Addr) {
	c.Helper()
	if got := c.ask(from, to).Client; got != want && c.seesClients() {
		c.Fatalf("%s to %s: seen as %s, want %s", from.Name, to, got, want)
	}
}

// refused fails unless the client is told at once. A node that refuses its own datagram fails the send.
func (c *trial) refused(from *lab.Host, to svc.Frontend) {
	c.Helper()
	if answer, err := c.try(from, to, labtest.Patience()); !errors.Is(err, syscall.ECONNREFUSED) && !errors.Is(err, syscall.EPERM) {
		c.Fatalf("%s to %s: got %+v, %v; want it refused", from.Name, to, answer, err)
	}
}

// dropped fails unless the client hears nothing.
func (c *trial) dropped(from *lab.Host, to svc.Frontend) {
	c.Helper()
	if answer, err := c.try(from, to, labtest.Glance()); !timedOut(err) && !errors.Is(err, syscall.EPERM) {
		c.Fatalf("%s to %s: got %+v, %v; want silence", from.Name, to, answer, err)
	}
}

// unanswered fails if any server answers.
func (c *trial) unanswered(from *lab.Host, to svc.Frontend) {
	c.Helper()
	if answer, err := c.try(from, to, labtest.Glance()); err == nil {
		c.Fatalf("%s to %s: answered by %s", from.Name, to, answer.Server)
	}
}

func timedOut(err error) bool {
	timeout, ok := errors.AsType[interface {
		error
		Timeout() bool
	}](err)
	return ok && timeout.Timeout() || errors.Is(err, os.ErrDeadlineExceeded)
}
