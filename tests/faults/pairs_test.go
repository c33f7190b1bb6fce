package faults

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/internal/node/localapi"
	"twill/internal/provision/setup"
	"twill/subnet"
	"twill/svc"
)

// The host ports of a trial's pods.
const churnPort, victimPort, latePort = hostPort + 1, hostPort + 2, hostPort + 3

// A trial is a scene whose node A suffers two faults, and what must follow from them.
type trial struct {
	*scene
	before lab.Status
	// picked selects the pods named web-*, remote b1, and ofVictim the pod whose record may be damaged.
	picked, remote, ofVictim svc.Service
	leaver, victim           *lab.Pod
	// webs holds the names of the pods that picked must lead to.
	webs []string

	storeDown, daemonDown, restarted, moved, recordDamaged bool

	mtu  int
	edit *setup.NetworkEdit
}

// A fault begins, and holds until the trial has been judged. Only the daemon is back before that.
type fault struct {
	// kind is shared by the forms of one fault, which are not paired with each other.
	kind, form string
	begin      func(*trial)
}

var faults = []fault{
	{"store", "down", (*trial).stopStore},
	{"daemon", "restart", func(tr *trial) {
		tr.A.Kill()
		tr.daemonDown, tr.restarted = true, true
	}},
	{"firewall", "flush", func(tr *trial) { tr.sh(tr.A.Host, "nft flush ruleset") }},
	{"uplink", "MTU", func(tr *trial) {
		tr.sh(tr.A.Host, "ip link set eth0 mtu 1400")
		tr.mtu -= 100
	}},
	{"uplink", "address", func(tr *trial) {
		tr.sh(tr.A.Host, "ip -4 address flush dev eth0; ip address add 192.0.2.11/24 dev eth0; "+defaultRoute)
		tr.A.Addrs, tr.moved = tr.LAN(11), true
	}},
	{"config", "change", func(tr *trial) {
		tr.edit = new(widening("10.244.0.0/15"))
		tr.edit.Domain = "corp.internal"
		tr.editNetwork(*tr.edit)
	}},
	{"pod", "churn", (*trial).churn},
	{"damaged", "services.json", func(tr *trial) { labtest.Check(tr, os.Truncate(tr.statePath("services.json"), 20)) }},
	{"damaged", "network.json", func(tr *trial) { labtest.Check(tr, os.Truncate(tr.statePath("network.json"), 20)) }},
	{"damaged", "record", func(tr *trial) {
		labtest.Check(tr, os.Truncate(tr.recordOf(tr.victim.Name), 20))
		tr.recordDamaged = true
	}},
}

func newTrial(t *testing.T, engine string) *trial {
	tr := &trial{scene: newScene(t, engine, subnet.VXLAN)}
	tr.leaver = labtest.PodOf(t, tr.A, withHostPort("web-leaver", churnPort))
	tr.victim = labtest.PodOf(t, tr.A, withHostPort("victim", victimPort))
	tr.webs = []string{tr.leaver.Name}
	tr.picked, tr.remote = tr.Put(t, picking("picked", "web-*")), tr.Put(t, picking("remote", "b1"))
	labtest.Reach(t, tr.a1, web(svc.TCP, tr.remote))
	tr.ofVictim = tr.Put(t, picking("of-victim", "victim"))
	tr.awaitSaved("of-victim", "b1")
	tr.before = tr.awaitWell(tr.A)
	tr.mtu = tr.before.MTU
	return tr
}

// stopStore ends the nodes' connections to etcd and refuses new ones. The test can still write to it,
// and so change the config in a way that the nodes learn only later.
func (tr *trial) stopStore() {
	tr.sh(tr.Router, `nft 'add table ip outage; add chain ip outage in { type filter hook input priority 0; }
		add rule ip outage in tcp dport 2379 tcp flags syn reject with tcp reset'`)
	tr.StopEtcd()
	labtest.Check(tr, tr.StartEtcd(labtest.Context(tr)))
	tr.storeDown = true
	if !tr.daemonDown {
		labtest.Check(tr, tr.A.Await(labtest.Context(tr), missesStore))
	}
}

func missesStore(s lab.Status) bool {
	return slices.ContainsFunc(s.Problems, func(p localapi.Problem) bool { return p.Part == "store" })
}

// churn replaces a pod with one that takes its host port. Without the daemon only the DEL can be done.
func (tr *trial) churn() {
	labtest.Check(tr, tr.leaver.Remove(labtest.Context(tr)))
	tr.webs = nil
	if !tr.daemonDown {
		tr.addWeb("web-heir", churnPort)
	}
}

// addWeb tries again after a failed ADD, as a runtime does.
func (tr *trial) addWeb(name string, port uint16) {
	tr.Helper()
	var pod *lab.Pod
	labtest.Eventually(tr, func() (err error) {
		pod, err = tr.A.AddPod(labtest.Context(tr), withHostPort(name, port))
		return err
	})
	labtest.Serve(tr, pod.Host, labtest.EchoPort)
	tr.webs = append(tr.webs, name)
}

func (tr *trial) run(first, second fault) {
	first.begin(tr)
	second.begin(tr)
	if tr.daemonDown {
		labtest.Start(tr, tr.A)
		tr.daemonDown = false
	}
	if len(tr.webs) == 0 {
		tr.addWeb("web-heir", churnPort)
	}
	tr.judgeStatus()
	tr.judgeTraffic()
	tr.addWeb("web-late", latePort)
	tr.judgeTraffic()

	if tr.storeDown {
		tr.sh(tr.Router, "nft delete table ip outage")
		tr.storeDown = false
	}
	if tr.recordDamaged {
		labtest.Check(tr, tr.victim.Remove(labtest.Context(tr)))
		tr.victim, tr.recordDamaged = nil, false
	}
	tr.judgeStatus()
	if tr.edit != nil {
		tr.awaitEdit(*tr.edit)
	}
	tr.judgeTraffic()
	labtest.AwaitServers(tr, tr.b1, web(svc.TCP, tr.picked), slices.Sorted(slices.Values(tr.webs))...)
	labtest.Reach(tr, tr.a1, web(svc.TCP, tr.Put(tr, labtest.Web("afterwards", tr.b1))))
	tr.awaitSaved("afterwards")
	tr.awaitWell(tr.A)
}

// judgeStatus waits until A is the node that it was, is ready, and has just the problems that are real.
func (tr *trial) judgeStatus() {
	tr.Helper()
	labtest.Eventually(tr, func() error {
		s, err := tr.A.Status(labtest.Context(tr))
		switch {
		case err != nil:
			return err
		case !s.Ready || s.ID != tr.before.ID || !slices.Equal(s.Subnets, tr.before.Subnets):
			return fmt.Errorf("the node is %+v, and was %+v", s, tr.before)
		case s.MTU != tr.mtu || s.Uplinks[0].Address != tr.A.Addrs[0]:
			return fmt.Errorf("the node has the MTU %d and %v, want %d and %s", s.MTU, s.Uplinks, tr.mtu, tr.A.Addrs[0])
		case missesStore(s) != tr.storeDown:
			return fmt.Errorf("the store is down: %t, and the problems are %v", tr.storeDown, s.Problems)
		case len(s.Problems) > 0 && !tr.storeDown && !tr.recordDamaged:
			return fmt.Errorf("nothing is wrong, and the problems are %v", s.Problems)
		case tr.recordDamaged && tr.restarted && !strings.Contains(fmt.Sprint(s.Problems), tr.statePath("pods")):
			return fmt.Errorf("a pod's record is lost, and the problems are %v", s.Problems)
		}
		return nil
	})
}

func (tr *trial) judgeTraffic() {
	tr.Helper()
	fromOutside := func(port uint16, server string) {
		tr.Helper()
		if got := labtest.Reach(tr, tr.Router, lab.At(svc.TCP, tr.A.Addrs[0], port)).Server; got != server {
			tr.Errorf("host port %d is answered by %s, want %s", port, got, server)
		}
	}
	for _, to := range []svc.Frontend{web(svc.TCP, tr.near), web(svc.UDP, tr.near), web(svc.TCP, tr.self), echo(svc.TCP, tr.Router)} {
		labtest.Reach(tr, tr.a1, to)
	}
	labtest.AwaitServers(tr, tr.a1, web(svc.TCP, tr.picked), slices.Sorted(slices.Values(tr.webs))...)
	fromOutside(hostPort, "a2")
	for i, port := range []uint16{churnPort, latePort}[:len(tr.webs)] {
		fromOutside(port, tr.webs[i])
	}
	if tr.victim != nil {
		labtest.ReachPod(tr, tr.a1, tr.victim.Host)
		// A new daemon has nothing but the record to learn a pod's name and host ports from.
		if !tr.recordDamaged || !tr.restarted {
			fromOutside(victimPort, tr.victim.Name)
			labtest.Reach(tr, tr.a1, web(svc.TCP, tr.ofVictim))
		}
	}
	// Only the store can tell B where A has gone.
	if !tr.moved || !tr.storeDown {
		tr.works()
		labtest.Reach(tr, tr.a1, web(svc.TCP, tr.remote))
	}
}

// formsOf returns the faults by kind, in their order.
func formsOf(faults []fault) (kinds [][]fault) {
	for i, f := range faults {
		if i == 0 || f.kind != faults[i-1].kind {
			kinds = append(kinds, nil)
		}
		kinds[len(kinds)-1] = append(kinds[len(kinds)-1], f)
	}
	return kinds
}

// Unless the full matrix is asked for, a kind's forms take turns, and engines other than nftables get
// the pairs of the first three kinds and every seventh of the rest.
func TestFaultsInPairs(t *testing.T) {
	labtest.Costly(t)
	t.Parallel()
	kinds := formsOf(faults)
	labtest.Engines(t, func(t *testing.T, engine string) {
		t.Parallel()
		for i, firsts := range kinds {
			for j, seconds := range kinds {
				sampled := engine == "nftables" || (2*i+j)%7 == 0
				switch {
				case i == j:
				case labtest.FullMatrix():
					runPairs(t, engine, firsts, seconds)
				case sampled:
					runPairs(t, engine, []fault{firsts[j%len(firsts)]}, []fault{seconds[(i+1)%len(seconds)]})
				}
			}
		}
	})
}

func runPairs(t *testing.T, engine string, firsts, seconds []fault) {
	for _, first := range firsts {
		for _, second := range seconds {
			t.Run(fmt.Sprintf("%s %s then %s %s", first.kind, first.form, second.kind, second.form), func(t *testing.T) {
				t.Parallel()
				newTrial(t, engine).run(first, second)
			})
		}
	}
}
