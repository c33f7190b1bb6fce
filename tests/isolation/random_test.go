package isolation

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"twill/internal/diagnose"
	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/internal/lab/policytest"
	"twill/internal/node/podrun"
	"twill/internal/policy"
	"twill/internal/policy/document"
	"twill/internal/policy/etcd"
	"twill/svc"
)

// A gamble is a cluster whose pods and policies change at random.
type gamble struct {
	*labtest.Bed
	dice  *policytest.Dice
	store *etcd.Store
	world policytest.World
	// pods holds the real one for each of the world's.
	pods []*lab.Pod
}

// A probe is a connection, and the host that makes it.
type probe struct {
	from *lab.Host
	to   svc.Frontend
	policy.Connection
}

func TestRandomPoliciesMeanInTheKernelWhatTheySay(t *testing.T) {
	kernelEnginesAlways(t, func(t *testing.T, engine string) {
		const seed, pods = 1, 6
		rounds := 12
		if labtest.FullMatrix() {
			rounds = 100
		} else if labtest.Slowdown() > 1 {
			rounds = 3
		}
		b := labtest.New(t, 2, labtest.On(engine, lab.Dual))
		g := &gamble{Bed: b, dice: policytest.NewDice(seed), store: etcd.New(b.Store), pods: make([]*lab.Pod, pods)}
		g.world = policytest.World{Pods: make([]*policy.Pod, pods), Nodes: map[string]*policy.Node{}, Namespaces: map[string]map[string]string{}}
		for _, n := range b.Nodes {
			g.world.Nodes[n.Name] = &policy.Node{Labels: policy.Labels{{Key: "kubernetes.io/hostname", Value: n.Name}}, Addrs: n.Addrs}
			g.dice.Nodes = append(g.dice.Nodes, n.Name)
			serve(t, n.Host)
		}
		serve(t, b.Router)
		for i := range pods {
			g.replacePod(t, i)
		}
		denied, sent := 0, 0
		for round := range rounds {
			g.replacePod(t, g.dice.IntN(pods))
			g.replacePolicies(t)
			if round%4 == 2 {
				n := policytest.One(g.dice, b.Nodes)
				n.Kill()
				labtest.Start(t, n)
			}
			var attempts []attempt
			probes := g.probes(t)
			for _, p := range probes {
				attempts = append(attempts, asking(p.from, p.to, g.world.Allows(p.Connection)))
				if sent++; !g.world.Allows(p.Connection) {
					denied++
				}
			}
			t.Log("round", round)
			await(t, attempts)
			g.wantTraces(t, probes)
		}
		if t.Logf("%d of %d connections were denied", denied, sent); denied == 0 || denied == sent {
			t.Error("that tries only one verdict")
		}
	})
}

func serve(t *testing.T, h *lab.Host) {
	for _, port := range policytest.Ports {
		labtest.Serve(t, h, port)
	}
}

func (g *gamble) replacePod(t *testing.T, i int) {
	if g.pods[i] != nil {
		labtest.Check(t, g.pods[i].Remove(labtest.Context(t)))
	}
	pod := &policy.Pod{ID: policy.ID{Namespace: policytest.One(g.dice, policytest.Namespaces), Name: fmt.Sprint("pod", i)}, Ports: g.dice.NamedPorts()}
	labels := g.dice.Labels()
	pod.Labels = policy.LabelsOf(labels)
	labels[policy.NamespaceLabel] = pod.Namespace
	for _, port := range pod.Ports {
		labels["port."+port.Name] = strings.ToLower(fmt.Sprint(port.Number, ".", port.Protocol))
	}
	g.pods[i] = labtest.PodOf(t, g.Nodes[i%2], podrun.Spec{Name: pod.Name, Labels: labels})
	serve(t, g.pods[i].Host)
	pod.Addrs, g.world.Pods[i] = g.pods[i].Addrs, pod
}

// replacePolicies keeps some, so that the kernel's rules are changed more often than made.
func (g *gamble) replacePolicies(t *testing.T) {
	g.dice.Addrs = slices.Concat(g.Router.Addrs, g.Nodes[0].Addrs)
	for _, pod := range g.pods {
		g.dice.Addrs = append(g.dice.Addrs, pod.Addrs...)
	}
	byID := map[policy.ID]document.Document{}
	var gone []policy.ID
	for _, d := range g.world.Policies {
		if byID[d.ID()] = d; g.dice.IntN(2) == 0 {
			delete(byID, d.ID())
			gone = append(gone, d.ID())
		}
	}
	if len(gone) > 0 {
		labtest.Check(t, g.store.Delete(labtest.Context(t), gone...))
	}
	for number := range 4 {
		d := g.dice.Policy(number)
		byID[d.ID()] = d
	}
	g.world.Policies = slices.SortedFunc(maps.Values(byID), func(a, b document.Document) int { return a.ID().Compare(b.ID()) })
	name := policytest.One(g.dice, policytest.Namespaces)
	g.world.Namespaces[name] = g.dice.Labels()
	plan, err := g.store.Plan(labtest.Context(t), etcd.Objects{Policies: g.world.Policies, Namespaces: []document.Namespace{{Name: name, Labels: g.world.Namespaces[name]}}})
	labtest.Check(t, err)
	labtest.Check(t, g.store.Write(labtest.Context(t), plan))
}

// probes returns one in a random family for each pair of ends, port and protocol. Those to the first pod go by a service.
func (g *gamble) probes(t *testing.T) (all []probe) {
	web := svc.Service{Name: "web", Endpoints: labtest.Endpoints(g.pods[0].Host)}
	for _, port := range policytest.Ports {
		for _, protocol := range []svc.Protocol{svc.TCP, svc.UDP} {
			web.Ports = append(web.Ports, svc.Port{Name: strings.ToLower(fmt.Sprintf("%s-%d", protocol, port)), Protocol: protocol, Port: port + 8000, TargetPort: port})
		}
	}
	web = g.Apply(t, web)
	add := func(from, to *lab.Host, fromOwnNode bool) {
		for _, port := range web.Ports {
			family := g.dice.IntN(2)
			c := policy.Connection{Client: from.Addrs[family], Server: to.Addrs[family], Protocol: port.Protocol, Port: port.TargetPort, FromOwnNode: fromOwnNode}
			at := netip.AddrPortFrom(c.Server, c.Port)
			if to == g.pods[0].Host {
				at = netip.AddrPortFrom(web.ClusterIPs[family], port.Port)
			} else if from == to {
				continue
			}
			all = append(all, probe{from, svc.Frontend{Addr: at, Protocol: c.Protocol}, c})
		}
	}
	for _, from := range g.pods {
		for _, to := range g.pods {
			add(from.Host, to.Host, false)
		}
		for _, to := range []*lab.Host{g.Nodes[0].Host, g.Nodes[1].Host, g.Router} {
			add(from.Host, to, false)
		}
		add(from.Node.Host, from.Host, true)
	}
	return all
}

// wantTraces traces some of the probes, each on any node.
func (g *gamble) wantTraces(t *testing.T, probes []probe) {
	for range 24 / labtest.Slowdown() {
		p, n := policytest.One(g.dice, probes), policytest.One(g.dice, g.Nodes)
		path := traced(t, n, p.Client.String(), p.to)
		if want := g.world.Allows(p.Connection); path.Complete != want || !want && path.Fault().Fault.Code != diagnose.PolicyDenies {
			t.Errorf("%s traces %+v to %+v, want allowed=%t", n.Name, p.Connection, path.Fault(), want)
		}
	}
}
