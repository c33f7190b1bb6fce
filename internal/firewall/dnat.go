package firewall

import (
	"encoding/binary"
	"fmt"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"twill/svc"
)

const (
	// maxSlots bounds the elements that one frontend's weights become. Shares that need more are
	// rounded; a frontend with more targets than this has one slot for each at least.
	maxSlots = 1024
	// insideSlots is where the slots for the node and its pods start.
	insideSlots = 1 << 16
	// hashSeed is fixed, so that every node sends a client to the same endpoint.
	hashSeed = 0x7477696c
)

// A Translation is the DNAT for one route. The zero value is none.
type Translation struct {
	// Targets serve every client. Inside, if set, replaces them for the node and its pods.
	Targets, Inside []svc.Target
	// Hash picks a target by the client's address instead of at random.
	Hash bool
	// Affinity honours the route's affinity.
	Affinity bool
}

// AddDNAT adds the table twill-<name>, which translates each route as translate says. That must
// give the same answer for a route until the route has gone.
//
// Each target is given slots in proportion to its weight, in one map keyed by frontend and slot.
// A rule's random number has a fixed range, so there is a rule for each distinct count of slots,
// and a set of the frontends that have that count.
func (f *Firewall) AddDNAT(name string, translate func(*svc.Route) Translation) {
	t := f.dnatTable(name, translate)
	t.optional = name == "hostports"
	f.tables = append(f.tables, t)
}

// A client is a kind of client, with its chain.
type client struct {
	chain     string
	firstSlot uint32
}

func (f *Firewall) dnatTable(name string, translate func(*svc.Route) Translation) *table {
	t := newTable(sharedTable + "-" + name)
	inside, anyone := client{"inside", insideSlots}, client{"anyone", 0}
	t.chain(inside.chain, anyone.chain)
	t.hook("prerouting", nftables.ChainTypeNAT, nftables.ChainHookPrerouting, priorityDNAT)
	t.hook("output", nftables.ChainTypeNAT, nftables.ChainHookOutput, priorityDNAT)
	t.rule("output", "the node is an inside client", jump(inside.chain))
	affinity := newAffinity(t, translate)
	for _, family := range f.families {
		t.rule("prerouting", "its pods are inside clients", family.only(), within(family.saddr, family.subnet), jump(inside.chain))
		slots := t.pin("slots"+family.suffix, append(family.frontend(), mark())...)
		slots.data = typeOf(family.endpoint()...)
		t.each(family, func(r *svc.Route, key string, emit func(element)) {
			translation := translate(r)
			for c, targets := range [...][]svc.Target{translation.Inside, translation.Targets} {
				if len(targets) == 0 {
					continue
				}
				client := [...]client{inside, anyone}[c]
				count := emitSlots(slots, key, client.firstSlot, targets, emit)
				emit(element{set: pickSet(t, family, slots, client, count, translation.Hash), key: key})
				if translation.Affinity && r.AffinitySeconds > 0 {
					affinity.emit(family, client.chain, poolOf(r, client == inside), key, emit)
				}
			}
		})
	}
	for _, chain := range []string{"prerouting", "output"} {
		t.rule(chain, "all other clients and frontends", jump(anyone.chain))
	}
	return t
}

func emitSlots(slots *set, key string, first uint32, targets []svc.Target, emit func(element)) (count uint32) {
	slotKey := append(make([]byte, 0, 28), key...)
	for i, share := range shares(targets) {
		value := endpointValue(targets[i].Addr)
		for range share {
			emit(element{slots, string(binary.NativeEndian.AppendUint32(slotKey, first+count)), value})
			count++
		}
	}
	return count
}

// shares returns how many slots each target has.
func shares(targets []svc.Target) []int {
	divisor, total := 0, 0
	for _, t := range targets {
		total += int(t.Weight)
		for w := int(t.Weight); w != 0; {
			divisor, w = w, divisor%w
		}
	}
	limit := max(maxSlots, 4*len(targets))
	counts := make([]int, len(targets))
	for i, t := range targets {
		if counts[i] = int(t.Weight) / divisor; total/divisor > limit {
			counts[i] = max(1, (int(t.Weight)*limit+total/2)/total)
		}
	}
	return counts
}

// pickSet returns the set of the frontends that have one count of slots.
func pickSet(t *table, family family, slots *set, c client, count uint32, hash bool) *set {
	how := "random"
	if hash {
		how = "hash"
	}
	return t.onDemand(fmt.Sprintf("%s%s-%s-%d", c.chain, family.suffix, how, count), func(s *set) {
		slot := field{nftables.TypeMark, func(r uint32) clause {
			if hash {
				return append(family.saddr.load(r), &expr.Hash{
					Type: expr.HashTypeJenkins, SourceRegister: r, DestRegister: r, Length: family.saddr.kind.Bytes,
					Modulus: count, Offset: c.firstSlot, Seed: hashSeed,
				})
			}
			const random = 1 // NFT_NG_RANDOM
			return clause{&expr.Numgen{Type: random, Register: r, Modulus: count, Offset: c.firstSlot}}
		}}
		s.key = typeOf(family.frontend()...)
		s.rules = []rule{newRule(c.chain, fmt.Sprintf("one of %d slots, by %s", count, how),
			family.only(), member(s, family.frontend()...), family.dnat(mapped(slots, append(family.frontend(), slot)...)))}
	})
}
