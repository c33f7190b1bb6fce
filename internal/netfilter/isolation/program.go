package isolation

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"

	"go4.org/netipx"

	"twill/internal/netfilter/nftable"
	"twill/internal/policy"
)

// emitItem emits what an item needs of the policy table in one family.
func emitItem(t *table, it item, tracked, untracked view, emit func(element)) {
	if it.program == nil {
		if m := it.member; tracked.Holds(m.Addr()) {
			emit(memberElement(t, tracked, m))
		}
		return
	}
	p := it.program
	for _, addr := range p.Pod.Addrs {
		if !tracked.Holds(addr) {
			continue
		}
		if !p.Open(policy.Ingress) || !p.Open(policy.Egress) {
			emit(element{Set: t.Set(named("isolated", tracked.Family)), Key: key(addr)})
		}
		for _, d := range policy.Directions {
			// An answer from NodeLocal DNSCache is untracked, as its question is. It passes as the node's.
			strays := p.Stages[d]
			if d == policy.Ingress && !p.Open(d) {
				strays = []policy.Stage{{Isolates: true}}
			}
			emit(t.Set(tracked.name(d.String())).GoingTo(key(addr), chainOf(t, tracked, d, p.Stages[d])))
			emit(t.Set(untracked.name(d.String())).GoingTo(key(addr), chainOf(t, untracked, d, strays)))
			emit(element{Set: t.Set(countersName(d, tracked.Family)), Key: key(addr)})
		}
	}
}

// contentName is the same for equal contents, in every run. Whoever may write a policy chooses the content, so the
// hash must be one for which no collision can be found.
func contentName(kind, content string) string {
	sum := sha256.Sum256([]byte(content))
	return fmt.Sprintf("%s-%x", kind, sum[:12])
}

func groupSet(t *table, v view, g *policy.Group) *nftable.Set {
	return t.OnDemand(contentName(named("peers", v.Family), g.Key), func(s *nftable.Set) {
		if s.Key = v.Saddr.Kind; g.HasPorts {
			s.Key = nftable.TypeOf(v.server, v.port)
		}
	})
}

func memberElement(t *table, v view, m policy.Member) element {
	e := element{Set: groupSet(t, v, m.Group), Key: key(m.Addr())}
	if m.Group.HasPorts {
		e.Key += string(bigEndian(m.Port())) + "\x00\x00"
	}
	return e
}

// chainOf returns the chain of the first stage, which leads to those of the others, or nil for none. Pods that have
// the same rules share it.
func chainOf(t *table, v view, d policy.Direction, stages []policy.Stage) *nftable.Chain {
	if len(stages) == 0 {
		return nil
	}
	stage, next := stages[0], chainOf(t, v, d, stages[1:])
	onward := nftable.Return()
	var content strings.Builder
	if next != nil {
		onward = nftable.Goto(next.Name)
		content.WriteString(next.Name)
	}
	fmt.Fprintln(&content, stage.Isolates)
	for _, step := range stage.Steps {
		if step.Group != nil {
			fmt.Fprintf(&content, "%q", step.Group.Key)
		}
		fmt.Fprintln(&content, step.Action, step.Addrs, step.Protocol, step.Ports)
	}
	return t.ChainOnDemand(contentName(v.name(d.String()), content.String()), func(c *nftable.Chain) {
		denied := nftable.Goto(denyChain(v, d))
		verdicts := [...]clause{policy.Accept: nftable.Return(), policy.Deny: denied, policy.Pass: onward}
		c.Needs = []element{{Chain: next}}
		for _, step := range stage.Steps {
			if match, needs, possible := matchOf(t, v, d, step); possible {
				c.Rules = append(c.Rules, nftable.NewRule(c.Name, step.Action.String(), match, verdicts[step.Action]))
				c.Needs = append(c.Needs, needs...)
			}
		}
		if stage.Isolates {
			c.Rules = append(c.Rules, nftable.NewRule(c.Name, "no rule accepts it", denied))
		} else {
			c.Rules = append(c.Rules, nftable.NewRule(c.Name, "no rule of this tier decides", onward))
		}
	})
}

// matchOf returns a step's match, and what that refers to. A step whose addresses are all of the other family is not
// possible. The cheapest questions come first.
func matchOf(t *table, v view, d policy.Direction, step policy.Step) (match clause, needs []element, possible bool) {
	addrs := slices.DeleteFunc(slices.Clone(step.Addrs), func(r netipx.IPRange) bool { return !v.Holds(r.From()) })
	if len(addrs) == 0 && len(step.Addrs) > 0 {
		return nil, nil, false
	}
	within := func(kind string, field nftable.Field, spans [][2][]byte) {
		if len(spans) == 1 {
			match = append(match, field.Between(spans[0][0], spans[0][1])...)
		} else if len(spans) > 1 {
			set := t.OnDemand(contentName(kind, fmt.Sprint(spans)), func(s *nftable.Set) { s.Key, s.Intervals, s.Shared = field.Kind, true, true })
			for _, span := range spans {
				needs = append(needs, element{Set: set, Key: nftable.Interval(span[0], span[1])})
			}
			match = append(match, set.Has(field)...)
		}
	}
	if step.HasPorts() {
		match = isProtocol(step.Protocol.Number())
	}
	var ports, blocks [][2][]byte
	for _, r := range step.Ports {
		ports = append(ports, [2][]byte{bigEndian(r.First), bigEndian(r.Last)})
	}
	for _, r := range addrs {
		blocks = append(blocks, [2][]byte{r.From().AsSlice(), r.To().AsSlice()})
	}
	within("ports", v.port, ports)
	_, peer := v.ends(d)
	match = append(match, v.context()...)
	within(named("blocks", v.Family), peer, blocks)
	if g := step.Group; g != nil {
		set, fields := groupSet(t, v, g), []nftable.Field{peer}
		if g.HasPorts {
			fields = append(fields, v.port)
		}
		match, needs = append(match, set.Has(fields...)...), append(needs, element{Set: set})
	}
	return match, needs, true
}
