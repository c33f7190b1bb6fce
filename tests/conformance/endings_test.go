package conformance

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os/exec"
	"strings"
	"testing"
	"time"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/svc"
)

// A pair is a cluster of its own, for the cases that restart daemons or change their flags: a
// client on one node, and two servers on the other.
type pair struct {
	*labtest.Bed
	node             *lab.Node
	client, old, new *lab.Pod
}

func newPair(t *testing.T, engine string, flags ...string) *pair {
	b := labtest.New(t, 2, labtest.On(engine, lab.Dual, flags...))
	return &pair{b, b.Nodes[0], labtest.Pod(t, b.Nodes[0], "client"), labtest.Pod(t, b.Nodes[1], "old"), labtest.Pod(t, b.Nodes[1], "new")}
}

// each returns a frontend for each cluster IP of a service.
func each(s svc.Service, protocol svc.Protocol) (frontends []svc.Frontend) {
	for _, addr := range s.ClusterIPs {
		frontends = append(frontends, lab.At(protocol, addr, 80))
	}
	return frontends
}

func (p *pair) dial(t *testing.T, s svc.Service, protocol svc.Protocol) (conns []*lab.Conn) {
	t.Helper()
	for _, to := range each(s, protocol) {
		conn := labtest.Dial(t, p.client.Host, to)
		_, err := conn.Ask(0)
		labtest.Check(t, err)
		conns = append(conns, conn)
	}
	return conns
}

// ends waits until a connection is reset or closed. Silence is not an end.
func ends(t *testing.T, conn *lab.Conn) {
	t.Helper()
	labtest.Eventually(t, func() error {
		_, err := conn.Ask(0)
		if timedOut(err) {
			t.Fatalf("the connection to %s hangs", conn.RemoteAddr())
		}
		if err == nil {
			return errors.New("the connection goes on")
		}
		return nil
	})
}

func TestDrainHasADeadline(t *testing.T) {
	labtest.Engines(t, func(t *testing.T, engine string) {
		t.Parallel()
		const drain = 3 * time.Second
		p := newPair(t, engine, "--drain-timeout", drain.String())
		removed, kept := p.Apply(t, labtest.Web("removed", p.old.Host)), p.Apply(t, labtest.Web("kept", p.old.Host))
		doomed, spared := p.dial(t, removed, svc.TCP), p.dial(t, kept, svc.TCP)

		start := time.Now()
		p.Put(t, labtest.Web("removed", p.new.Host))
		kept.Endpoints = labtest.Endpoints(p.old.Host, p.new.Host)
		kept.Endpoints[0].State, kept.Endpoints[1].State = svc.Terminating, svc.Terminating
		p.Put(t, kept)
		for _, conn := range doomed {
			if ends(t, conn); time.Since(start) < drain {
				t.Fatalf("the connection ended %s after its endpoint was removed, before the deadline of %s", time.Since(start), drain)
			}
		}
		for _, conn := range spared {
			_, err := conn.Ask(0)
			labtest.Check(t, err)
		}
	})
}

// Case 23.
func TestAffinityTimesOut(t *testing.T) {
	labtest.Engines(t, func(t *testing.T, engine string) {
		t.Parallel()
		p, silence := newPair(t, engine), 1500*time.Millisecond
		if engine == "ipvs" {
			// IPVS keeps a client for as long as it remembers a connection, in steps of a minute.
			labtest.Sh(t, p.node.Host, "ipvsadm --set 0 0 5")
			silence = 70 * time.Second
		}
		s := labtest.Web("web", p.old.Host)
		s.AffinitySeconds, s.Scheduler = 1, svc.WeightedRoundRobin
		s = p.Apply(t, s)
		askAll := func() (servers string) {
			for _, conn := range append(p.dial(t, s, svc.TCP), p.dial(t, s, svc.UDP)...) {
				answer, err := conn.Ask(0)
				if stream, ok := conn.Conn.(*net.TCPConn); ok {
					err = errors.Join(err, stream.SetLinger(0)) // After a reset it is soon forgotten.
				}
				labtest.Check(t, errors.Join(err, conn.Close()))
				servers += answer.Server + " "
			}
			return servers
		}
		askAll()
		s.Endpoints = labtest.Endpoints(p.old.Host, p.new.Host)
		s.Endpoints[2].Weight, s.Endpoints[3].Weight = 1000, 1000
		p.Apply(t, s)
		// The odds are one in a thousand that a client picks the old endpoint again.
		for try := 1; ; try++ {
			if time.Sleep(silence); askAll() == "new new new new " {
				return
			} else if try == 3 {
				t.Fatalf("still pinned after %d silences of %s", try, silence)
			}
		}
	})
}

// Case 38, with the faults around a restart.
func TestRestart(t *testing.T) {
	labtest.Engines(t, func(t *testing.T, engine string) {
		t.Parallel()
		p := newPair(t, engine)
		stable, moved := p.Apply(t, labtest.Web("stable", p.old.Host)), p.Apply(t, labtest.Web("moved", p.old.Host))
		deleted := labtest.Web("deleted", p.old.Host)
		deleted.Ports[1].NodePort = 30053
		p.Apply(t, deleted)
		streams, movedFlows := p.dial(t, stable, svc.TCP), p.dial(t, moved, svc.UDP)
		deletedFlow := labtest.Dial(t, p.Router, lab.At(svc.UDP, p.node.Addrs[0], 30053))
		_, err := deletedFlow.Ask(0)
		labtest.Check(t, err)

		p.node.Kill()
		if engine != "userspace" {
			p.dial(t, stable, svc.TCP)
		}
		p.Put(t, labtest.Web("moved", p.new.Host))
		p.Delete(t, "deleted")
		labtest.Start(t, p.node)

		c := &trial{T: t}
		for _, conn := range movedFlows {
			conn.SetPatience(labtest.Glance())
			flow{c, conn}.movesTo(p.new.Host, labtest.EchoPort)
		}
		deletedFlow.SetPatience(labtest.Glance())
		flow{c, deletedFlow}.stops()
		for _, conn := range streams {
			if engine == "userspace" {
				ends(t, conn)
			} else if _, err := conn.Ask(0); err != nil {
				t.Fatalf("a connection did not outlive the restart: %v", err)
			}
		}
	})
}

// The rest of case 38.
func TestFirewallReload(t *testing.T) {
	labtest.Engines(t, func(t *testing.T, engine string) {
		t.Parallel()
		p := newPair(t, engine, "--nodeport-loopback")
		s := labtest.Web("web", p.old.Host)
		s.Ports[0].NodePort, s.AffinitySeconds, s.Scheduler = 30080, 60, svc.SourceHash
		s.LoadBalancerIPs, s.SourceRanges = lab.Dual.Pick("203.0.113.1", "2001:db8:1::1"), lab.OnLink(p.Router.Addrs)
		s = p.Apply(t, s)
		c := &trial{T: t, world: &world{}}
		labtest.PodOf(t, p.node, c.publishing(netip.Addr{}, 8000))
		for _, damage := range []string{"nft list ruleset", "nft flush ruleset", "nft flush chain inet twill postrouting", "nft flush table inet twill-" + engine} {
			labtest.Sh(t, p.node.Host, damage)
			for _, to := range each(s, svc.TCP) {
				labtest.Reach(t, p.client.Host, to)
			}
			labtest.Reach(t, p.client.Host, lab.At(svc.TCP, p.Router.Addrs[0], 7))
			labtest.Reach(t, p.Router, lab.At(svc.TCP, p.node.Addrs[0], 8000))
			labtest.Reach(t, p.node.Host, lab.At(svc.TCP, localhost, 30080))
		}
	})
}

func TestNodePortAddresses(t *testing.T) {
	labtest.Engines(t, func(t *testing.T, engine string) {
		t.Parallel()
		p := newPair(t, engine, "--nodeport-addresses", "192.0.2.64/26")
		s := labtest.Web("web", p.old.Host)
		s.Ports[0].NodePort = 30080
		p.Apply(t, s)
		added := p.LAN(70)[:1]
		labtest.Check(t, p.node.Configure("eth0", lab.OnLink(added), nil))
		labtest.Reach(t, p.Router, lab.At(svc.TCP, added[0], 30080))
		c := &trial{T: t}
		c.refused(p.Router, lab.At(svc.TCP, p.node.Addrs[0], 30080))
		c.refused(p.node.Host, lab.At(svc.TCP, localhost, 30080))
	})
}

func rate() int { return 1000 / labtest.Slowdown() / labtest.Slowdown() }

// Case 39, and the same through a cluster IP.
func TestRollingReplacement(t *testing.T) {
	labtest.Engines(t, func(t *testing.T, engine string) {
		p := newPair(t, engine)
		running := []*lab.Pod{p.old, p.new, labtest.Pod(t, p.Nodes[1], "third")}
		for round, name := range []string{"cluster IP", "load balancer, Cluster", "load balancer, Local"} {
			s := labtest.Web("web", running[0].Host, running[1].Host, running[2].Host)
			s.LoadBalancerIPs, s.ExternalPolicy = lab.Dual.Pick("203.0.113.10", "2001:db8:1::10"), []svc.Policy{2: svc.Local}[round]
			s = p.Apply(t, s)
			from, to := p.client.Host, each(s, svc.TCP)
			if round > 0 {
				from, to = p.Router, each(svc.Service{ClusterIPs: s.LoadBalancerIPs}, svc.TCP)
				for _, addr := range s.LoadBalancerIPs {
					labtest.Check(t, p.Router.Route(addr, p.Nodes[round-1].Host))
				}
			}
			start, l := time.Now(), labtest.StartLoad(from, to, rate(), 100)
			for i := range 3 {
				fresh := labtest.Pod(t, p.Nodes[1], fmt.Sprint("pod-", round, i))
				s.Endpoints = append(s.Endpoints, labtest.Endpoints(fresh.Host)...)
				s.Endpoints[0].State, s.Endpoints[1].State = svc.Terminating, svc.Terminating
				p.Apply(t, s)
				l.Await(t, rate()/4)
				s.Endpoints = s.Endpoints[2:]
				p.Apply(t, s)
				labtest.Check(t, running[0].Remove(labtest.Context(t)))
				running = append(running[1:], fresh)
				l.Await(t, rate()/4)
			}
			l.Stop(t, 0)
			t.Logf("%s: %d connections, %.0f a second, none failed", name, l.Done.Load(), float64(l.Done.Load())/time.Since(start).Seconds())
		}
	})
}

func TestProxyLeavesTheDaemonItsDescriptors(t *testing.T) {
	labtest.NeedEngine(t, "userspace")
	t.Parallel()
	p := newPair(t, "userspace")
	to := each(p.Apply(t, labtest.Web("web", p.old.Host)), svc.TCP)[0]
	labtest.Check(t, p.node.Stop())
	p.node.Launch = func(cmd *exec.Cmd) error {
		cmd.Path, cmd.Args = labtest.Tool(t, "prlimit"), append([]string{"prlimit", "--nofile=240"}, cmd.Args...)
		return p.node.Do(cmd.Start)
	}
	labtest.Start(t, p.node)
	const room = 240 / 12
	var open []*lab.Conn
	for range room {
		open = append(open, labtest.Dial(t, p.client.Host, to))
	}
	if _, err := p.client.Ask(to, labtest.Glance()); !timedOut(err) {
		t.Errorf("a client past the limit got %v, want it to wait", err)
	}
	for range 300 {
		labtest.Ask(t, p.client.Host, svc.Frontend{Addr: to.Addr, Protocol: svc.UDP})
	}
	labtest.Pod(t, p.node, "meanwhile")
	labtest.Check(t, open[0].Close())
	labtest.Ask(t, p.client.Host, to)
}

func TestChangeOfEngine(t *testing.T) {
	for _, engines := range [][]string{{"nftables", "userspace"}, {"userspace", "nftables"}, {"nftables", "ipvs"}, {"ipvs", "nftables"}} {
		from, to := engines[0], engines[1]
		t.Run(from+" to "+to, func(t *testing.T) {
			if from == "ipvs" || to == "ipvs" {
				labtest.NeedEngine(t, "ipvs")
			} else {
				labtest.NeedEngine(t, "userspace")
			}
			p := newPair(t, from)
			s := p.Apply(t, labtest.Web("web", p.old.Host))
			open := p.dial(t, s, svc.TCP)
			// The proxy serves nothing while its daemon is down.
			l := new(labtest.Load)
			if from != "userspace" {
				l = labtest.StartLoad(p.client.Host, each(s, svc.TCP), rate()/4, 1)
				l.Await(t, rate()/10)
			}
			labtest.Check(t, p.node.Stop())
			p.node.Flags = []string{"--services", to}
			if status := labtest.Start(t, p.node); status.Engine != to {
				t.Fatalf("the engine is %s", status.Engine)
			}
			if from != "userspace" {
				l.Await(t, rate()/10)
			}
			// The one connection that is open at the moment of the change ends with IPVS.
			l.Stop(t, map[string]int64{"ipvs": 1}[from])
			p.dial(t, s, svc.TCP)
			for _, conn := range open {
				if from == "userspace" {
					ends(t, conn)
				} else if _, err := conn.Ask(0); err != nil && from == "nftables" || timedOut(err) {
					t.Errorf("an open connection: %v", err)
				}
			}
			left := labtest.Sh(t, p.node.Host, "nft list tables") + labtest.Sh(t, p.node.Host, "ip rule") + labtest.Sh(t, p.node.Host, "ip route show table all proto 116")
			if from == "ipvs" {
				left += labtest.Sh(t, p.node.Host, "ipvsadm -Sn")
			}
			for _, trace := range append(map[string][]string{"ipvs": {"7116", "7117", "-A "}}[from], "twill-"+from) {
				if strings.Contains(left, trace) {
					t.Errorf("%q is left behind in:\n%s", trace, left)
				}
			}
		})
	}
}
