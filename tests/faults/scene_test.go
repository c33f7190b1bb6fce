// Package faults does to running nodes what breaks overlays in the field.
package faults

import (
	"fmt"
	"testing"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/internal/node/podrun"
	"twill/internal/node/pods"
	"twill/subnet"
	"twill/svc"
)

func TestMain(m *testing.M) { labtest.Main(m) }

const nodePort, hostPort = 30080, 8000

// A scene is the nodes A and B, with the pods a1 and a2 on A, and b1 on B. The service far has b1, near a2, and self a1.
type scene struct {
	testing.TB
	*labtest.Bed
	engine          string
	backend         subnet.BackendType
	A, B            *lab.Node
	a1, a2, b1      *lab.Host
	far, near, self svc.Service
}

func newScene(t testing.TB, engine string, backend subnet.BackendType, flags ...string) *scene {
	labtest.NeedRoot(t)
	options := labtest.On(engine, lab.IPv4, flags...)
	options.Backend = lab.BackendOf(backend)
	s := &scene{TB: t, Bed: labtest.New(t, 2, options), engine: engine, backend: backend}
	s.A, s.B = s.Nodes[0], s.Nodes[1]
	s.a1, s.b1 = labtest.Pod(t, s.A, "a1").Host, labtest.Pod(t, s.B, "b1").Host
	s.a2 = labtest.PodOf(t, s.A, podrun.Spec{Name: "a2", HostPorts: []pods.HostPort{{Port: hostPort, PodPort: labtest.EchoPort}}}).Host
	labtest.Serve(t, s.Router, labtest.EchoPort)
	far := labtest.Web("far", s.b1)
	far.Ports[0].NodePort, far.Ports[1].NodePort = nodePort, nodePort
	s.far, s.near, s.self = s.Put(t, far), s.Put(t, labtest.Web("near", s.a2)), s.Apply(t, labtest.Web("self", s.a1))
	return s
}

// everywhere runs a test on each engine and backend. Unless the full matrix is asked for, it takes vxlan, and on
// nftables one other backend too.
func everywhere(t *testing.T, test func(*testing.T, *scene), flags ...string) {
	t.Parallel()
	backends := []subnet.BackendType{subnet.VXLAN, subnet.HostGW, subnet.UDP, subnet.WireGuard, subnet.IPIP}
	second := backends[1+len(t.Name())%3] // The tests take turns.
	labtest.Engines(t, func(t *testing.T, engine string) {
		t.Parallel()
		for _, backend := range backends {
			if backend == subnet.VXLAN || engine == "nftables" && backend == second || labtest.FullMatrix() {
				t.Run(string(backend), func(t *testing.T) {
					t.Parallel()
					test(t, newScene(t, engine, backend, flags...))
				})
			}
		}
	})
}

// once runs a test that depends on neither.
func once(t *testing.T, flags ...string) *scene {
	labtest.NeedEngine(t, "nftables")
	t.Parallel()
	return newScene(t, "nftables", subnet.VXLAN, flags...)
}

// A step is one of several cases that share a scene, and leave it as they found it.
type step struct {
	name string
	run  func(*scene)
}

func (s *scene) steps(t *testing.T, steps ...step) {
	for _, one := range steps {
		if !t.Run(one.name, func(t *testing.T) {
			own := *s
			own.TB = t
			one.run(&own)
		}) {
			return
		}
	}
}

func (s *scene) sh(h *lab.Host, format string, args ...any) string {
	s.Helper()
	return labtest.Script(s, h, s.A, fmt.Sprintf(format, args...))
}

func web(protocol svc.Protocol, s svc.Service) svc.Frontend {
	return lab.At(protocol, s.ClusterIPs[0], 80)
}

func echo(protocol svc.Protocol, h *lab.Host) svc.Frontend {
	return lab.At(protocol, h.Addrs[0], labtest.EchoPort)
}

// works waits until every kind of path through A does.
func (s *scene) works() {
	s.Helper()
	for _, to := range []svc.Frontend{web(svc.TCP, s.far), web(svc.TCP, s.near), web(svc.TCP, s.self), echo(svc.TCP, s.Router)} {
		labtest.Reach(s, s.a1, to)
	}
	labtest.Reach(s, s.b1, echo(svc.UDP, s.a1))
	for _, port := range []uint16{nodePort, hostPort} {
		labtest.Reach(s, s.Router, lab.At(svc.TCP, s.A.Addrs[0], port))
	}
}

func (s *scene) holdings() []string {
	s.Helper()
	all, err := labtest.Holdings(s.A, s.engine)
	labtest.Check(s, err)
	return all
}

func (s *scene) repairs(kind string) float64 {
	s.Helper()
	return labtest.Metric(s, s.A, `twill_repairs_total{kind="`+kind)
}

func (s *scene) awaitWell(n *lab.Node) (status lab.Status) {
	s.Helper()
	labtest.Check(s, n.Await(labtest.Context(s), func(got lab.Status) bool { status = got; return got.Ready && len(got.Problems) == 0 }))
	return status
}

// steady keeps a1 asking b1 with datagrams, which nothing sends again, until the returned function is called.
func (s *scene) steady() (stop func()) {
	load := labtest.StartLoad(s.a1, []svc.Frontend{web(svc.UDP, s.far), echo(svc.UDP, s.b1)}, 100/labtest.Slowdown(), 50)
	s.Cleanup(func() { load.Stop(s, 1<<62) })
	return func() {
		s.Helper()
		load.Await(s, 10)
		load.Stop(s, 0)
	}
}
