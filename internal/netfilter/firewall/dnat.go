package firewall

import (
	"encoding/binary"
	"fmt"
	"math/bits"
	"strconv"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"twill/svc"
)

// hashSeed is fixed, so that every node sends a client to the same endpoint.
const hashSeed = 0x7477696c

// The kinds of client. Each has a chain of that name.
const (
	inside = "inside"
	anyone = "anyone"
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
// Each target is given slots in proportion to its weight, in a map keyed by frontend and slot.
// A rule's random number has a fixed range, so there is a rule for each distinct count of slots,
// and a set of the frontends that have that count.
func (f *Firewall) AddDNAT(name string, translate func(*svc.Route) Translation) {
	t := f.dnatTable(name, translate)
	t.optional = name == "hostports"
	f.tables = append(f.tables, t)
}

func (f *Firewall) dnatTable(name string, translate func(*svc.Route) Translation) *table {
	t := newTable(sharedTable + "-" + name)
	t.chain(recallChain(inside), inside, recallChain(anyone), anyone)
	t.hook("prerouting", nftables.ChainTypeNAT, nftables.ChainHookPrerouting, priorityDNAT)
	t.hook("output", nftables.ChainTypeNAT, nftables.ChainHookOutput, priorityDNAT)
	send := func(from, client, purpose string, match ...clause) {
		t.rule(from, purpose, joined(match), jump(recallChain(client)))
		t.rule(from, purpose, joined(match), jump(client))
	}
	send("output", inside, "the node is an inside client")
	affinity := newAffinity(t, translate)
	for _, family := range f.families {
		send("prerouting", inside, "its pods are inside clients", family.only(), within(family.saddr, family.subnet))
		for _, client := range []string{inside, anyone} {
			t.each(family, func(r *svc.Route, key string, emit func(element)) {
				translation := translate(r)
				targets := translation.Targets
				if client == inside {
					targets = translation.Inside
				}
				if len(targets) == 0 {
					return
				}
				endpoints := fillSlots(targets)
				slots := slotsMap(t, family, client, len(endpoints))
				slotKey := append(make([]byte, 0, 28), key...)
				for slot, endpoint := range endpoints {
					emit(element{slots, string(binary.NativeEndian.AppendUint32(slotKey, uint32(slot))), endpoint})
				}
				emit(element{set: pickSet(t, family, slots, client, uint32(len(endpoints)), translation.Hash), key: key})
				if translation.Affinity && r.AffinitySeconds > 0 {
					affinity.emit(family, client, poolOf(r, client == inside), key, emit)
				}
			})
		}
	}
	send("prerouting", anyone, "all other clients and frontends")
	send("output", anyone, "all other frontends")
	return t
}

// slotsMap returns the map for the frontends that have a count of slots. The kernel may check every
// element of a map when a rule on it is added, so each small count has its own. Large counts share
// one within a power of two, so that a large frontend need not move when it grows by one.
func slotsMap(t *table, family family, client string, count int) *set {
	const small = 32
	band := strconv.Itoa(count)
	if count > small {
		band = "to-" + strconv.Itoa(1<<bits.Len(uint(count-1)))
	}
	return t.onDemand(client+family.suffix+"-slots-"+band, func(s *set) {
		s.key, s.data = typeOf(append(family.frontend(), mark())...), typeOf(family.endpoint()...)
	})
}

// pickSet returns the set of the frontends that have one count of slots.
func pickSet(t *table, family family, slots *set, client string, count uint32, hash bool) *set {
	how := "random"
	if hash {
		how = "hash"
	}
	return t.onDemand(fmt.Sprintf("%s%s-%s-%d", client, family.suffix, how, count), func(s *set) {
		slot := field{nftables.TypeMark, func(r uint32) clause {
			if hash {
				return append(family.saddr.load(r), &expr.Hash{
					Type: expr.HashTypeJenkins, SourceRegister: r, DestRegister: r, Length: family.saddr.kind.Bytes, Modulus: count, Seed: hashSeed,
				})
			}
			const random = 1 // NFT_NG_RANDOM
			return clause{&expr.Numgen{Type: random, Register: r, Modulus: count}}
		}}
		s.key = typeOf(family.frontend()...)
		s.rules = []rule{newRule(client, fmt.Sprintf("one of %d slots, by %s", count, how),
			family.only(), member(s, family.frontend()...), family.dnat(mapped(slots, append(family.frontend(), slot)...)))}
	})
}
