package policy_test

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"testing"
	"time"

	"go4.org/netipx"

	"twill/internal/lab/policytest"
	"twill/internal/policy"
	"twill/internal/policy/document"
	"twill/internal/reconcile/publish"
	"twill/svc"
)

var subnets = []netip.Prefix{netip.MustParsePrefix("10.0.1.0/24"), netip.MustParsePrefix("fd00::100/120")}

// addrsAt returns both of a place. The places from 0 to 3 are on the node, and the others elsewhere.
func addrsAt(place int) []netip.Addr {
	subnet := 1 + place/4
	return []netip.Addr{netip.MustParseAddr(fmt.Sprintf("10.0.%d.%d", subnet, 2+place)), netip.MustParseAddr(fmt.Sprintf("fd00::%d%02x", subnet, 2+place))}
}

const localPlaces, places = 4, 8

// A history is a world that changes at random, and a compiler that hears of each step.
type history struct {
	*testing.T
	dice     *policytest.Dice
	compiler *policy.Compiler
	sum      sum
	clock    time.Time

	world    policytest.World
	pods     map[string]*policy.Pod
	policies map[string]document.Document
}

// A sum is a ruleset that deltas have built, as the kernel's is.
type sum struct {
	programs map[string]*policy.Program
	members  map[policy.Member]int
}

func (s sum) add(d policy.Delta) {
	for _, p := range d.Gone.Programs {
		delete(s.programs, p.Key)
	}
	for _, p := range d.Come.Programs {
		s.programs[p.Key] = p
	}
	for _, m := range d.Gone.Members {
		s.members[m]--
	}
	for _, m := range d.Come.Members {
		s.members[m]++
	}
	maps.DeleteFunc(s.members, func(_ policy.Member, n int) bool { return n == 0 })
}

// allows runs the programs as the kernel does.
func (s sum) allows(c policy.Connection) bool {
	for _, p := range s.programs {
		if slices.Contains(p.Pod.Addrs, c.Client) && !s.runs(p.Stages[policy.Egress], c.Server, c) ||
			slices.Contains(p.Pod.Addrs, c.Server) && !s.runs(p.Stages[policy.Ingress], c.Client, c) {
			return false
		}
	}
	return true
}

func (s sum) runs(stages []policy.Stage, peer netip.Addr, c policy.Connection) bool {
	matches := func(step policy.Step) bool {
		member := policy.Member{Group: step.Group, AddrPort: netip.AddrPortFrom(peer, 0)}
		if step.Group != nil && step.Group.HasPorts {
			member.AddrPort = netip.AddrPortFrom(peer, c.Port)
		}
		return (!step.HasPorts() || !c.Portless && step.Protocol == c.Protocol) &&
			(step.Group == nil || s.members[member] > 0) &&
			(step.Addrs == nil || slices.ContainsFunc(step.Addrs, func(r netipx.IPRange) bool { return r.Contains(peer) })) &&
			(step.Ports == nil || slices.ContainsFunc(step.Ports, func(r policy.PortRange) bool { return r.First <= c.Port && c.Port <= r.Last }))
	}
	for _, stage := range stages {
		if i := slices.IndexFunc(stage.Steps, matches); i >= 0 && stage.Steps[i].Action != policy.Pass {
			return stage.Steps[i].Action == policy.Accept
		} else if i < 0 && stage.Isolates {
			return false
		}
	}
	return true
}

func put[K comparable, V any](change *publish.Change[K, V], key K, value V, deleted bool) {
	if change.Put == nil {
		change.Put = map[K]V{}
	}
	if change.Put[key] = value; deleted {
		delete(change.Put, key)
		change.Deleted = append(change.Deleted, key)
	}
}

func (h *history) step(c *policy.Change) {
	d, deleted := h.dice, h.dice.IntN(4) == 0
	switch d.IntN(8) {
	case 0:
		name, labels := policytest.One(d, policytest.Namespaces), d.Labels()
		if h.world.Namespaces[name] = labels; deleted {
			delete(h.world.Namespaces, name)
		}
		put(&c.Namespaces, name, policy.LabelsOf(labels), deleted)
	case 1:
		name := policytest.One(d, d.Nodes)
		node := &policy.Node{Labels: policy.Labels{{Key: "kubernetes.io/hostname", Value: name}}, Addrs: addrsAt(places + d.IntN(2))}
		if h.world.Nodes[name] = node; deleted {
			delete(h.world.Nodes, name)
		}
		put(&c.Nodes, name, node, deleted)
	case 2, 3, 4:
		h.changePod(c, deleted)
	default:
		doc := d.Policy(d.IntN(5))
		p, mistakes := doc.Policy()
		if len(mistakes) > 0 {
			h.Fatal(mistakes)
		}
		if h.policies[doc.ID().String()] = doc; deleted {
			delete(h.policies, doc.ID().String())
		}
		put(&c.Policies, doc.ID(), p, deleted)
	}
}

// changePod gives remote pods any remote place, so that two often claim one.
func (h *history) changePod(c *policy.Change, deleted bool) {
	d, place := h.dice, h.dice.IntN(places)
	key := fmt.Sprint("pod", place)
	h.clock = h.clock.Add(time.Second)
	pod := &policy.Pod{
		ID:     policy.ID{Namespace: policytest.One(d, policytest.Namespaces), Name: key},
		Labels: policy.LabelsOf(d.Labels()), Ports: d.NamedPorts(), Addrs: addrsAt(place), Created: h.clock,
	}
	if h.pods[key] = pod; deleted {
		delete(h.pods, key)
	}
	if place < localPlaces {
		put(&c.Local, key, pod, deleted)
		// What the store says of the node's own addresses counts for nothing.
		put(&c.Pods, policy.ID{Name: key}, &policy.Pod{ID: pod.ID, Addrs: pod.Addrs, Created: h.clock.Add(time.Hour)}, false)
		return
	}
	pod.Addrs = addrsAt(localPlaces + d.IntN(places-localPlaces))
	put(&c.Pods, policy.ID{Name: key}, pod, deleted)
}

func connections() (all []policy.Connection) {
	for pair := range (places + 2) * (places + 2) {
		client, server := pair/(places+2), pair%(places+2)
		c := policy.Connection{Client: addrsAt(client)[pair%2], Server: addrsAt(server)[pair%2], Portless: true}
		all = append(all, c)
		for i := range 6 {
			c.Portless, c.Protocol, c.Port = false, svc.Protocol((i+pair)%3), uint16(80+i/2)
			all = append(all, c)
		}
	}
	return all
}

func TestProgramsAndVerdictsMeanWhatTheDocumentsSay(t *testing.T) {
	probes, denied, judged := connections(), 0, 0
	for seed := range uint64(40) {
		h := &history{
			T: t, dice: policytest.NewDice(seed), compiler: policy.NewCompiler(subnets),
			sum:   sum{map[string]*policy.Program{}, map[policy.Member]int{}},
			world: policytest.World{Namespaces: map[string]map[string]string{}, Nodes: map[string]*policy.Node{}},
			pods:  map[string]*policy.Pod{}, policies: map[string]document.Document{},
		}
		h.dice.Nodes = []string{"one", "two"}
		for place := range places + 2 {
			h.dice.Addrs = append(h.dice.Addrs, addrsAt(place)...)
		}
		for round := range 25 {
			var change policy.Change
			for range 1 + h.dice.IntN(5) {
				h.step(&change)
			}
			h.sum.add(h.compiler.Apply(change))
			h.world.Pods, h.world.Policies = slices.Collect(maps.Values(h.pods)), slices.Collect(maps.Values(h.policies))
			h.wantTheSumToBeTheRuleset(seed, round)
			for _, c := range probes {
				verdict := h.compiler.Judge(c)
				if want := h.world.Allows(c); verdict.Allowed() != want {
					t.Fatalf("seed %d, round %d: %+v is judged %+v, want allowed=%t", seed, round, c, verdict, want)
				}
				isLocal := func(addr netip.Addr) bool { return subnets[0].Contains(addr) || subnets[1].Contains(addr) }
				deniedHere := verdict[policy.Egress].Denied && isLocal(c.Client) || verdict[policy.Ingress].Denied && isLocal(c.Server)
				if h.sum.allows(c) == deniedHere {
					t.Fatalf("seed %d, round %d: the programs and the verdict %+v differ on %+v", seed, round, verdict, c)
				}
				if judged++; !verdict.Allowed() {
					denied++
				}
			}
		}
	}
	if denied < judged/20 || denied > judged/2 {
		t.Errorf("%d of %d connections were denied, which tries one side too little", denied, judged)
	}
}

func (h *history) wantTheSumToBeTheRuleset(seed uint64, round int) {
	whole := sum{map[string]*policy.Program{}, map[policy.Member]int{}}
	whole.add(policy.Delta{Come: h.compiler.Ruleset()})
	if !maps.Equal(whole.programs, h.sum.programs) || !maps.Equal(whole.members, h.sum.members) {
		h.Fatalf("seed %d, round %d: the deltas add up to %v, and the ruleset is %v", seed, round, h.sum, whole)
	}
	used := map[*policy.Group]bool{}
	for _, p := range whole.programs {
		for _, stage := range slices.Concat(p.Stages[:]...) {
			for _, step := range stage.Steps {
				used[step.Group] = true
			}
		}
	}
	for m := range whole.members {
		if !used[m.Group] {
			h.Fatalf("seed %d, round %d: no program uses the group %s", seed, round, m.Group.Key)
		}
	}
}

func TestARemotePodChangesOnlyItsOwnMembers(t *testing.T) {
	compiler := policy.NewCompiler(subnets)
	id := policy.ID{Namespace: "x", Name: "all"}
	all := policy.PodSelector{Namespace: "x"}
	var change policy.Change
	put(&change.Policies, id, &policy.Policy{ID: id, Tier: policy.Namespaced, Subject: all, Isolates: [2]bool{true},
		Rules: [2][]policy.Rule{{{Peers: []policy.Peer{{Pods: &all}}}}}}, false)
	put(&change.Local, "veth", &policy.Pod{ID: id, Addrs: addrsAt(0)}, false)
	compiler.Apply(change)

	change = policy.Change{}
	put(&change.Pods, id, &policy.Pod{ID: id, Addrs: addrsAt(localPlaces)}, false)
	if d := compiler.Apply(change); len(d.Come.Members) != 2 || len(d.Come.Programs)+len(d.Gone.Programs)+len(d.Gone.Members) > 0 {
		t.Errorf("a new pod gives %+v, want its two addresses", d)
	}
	change.Pods.Put[id] = &policy.Pod{ID: id, Addrs: addrsAt(localPlaces), Labels: policy.Labels{{Key: "unused", Value: "label"}}}
	if d := compiler.Apply(change); !d.Empty() {
		t.Errorf("a label that no selector asks for gives %+v", d)
	}
}
