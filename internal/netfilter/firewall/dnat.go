package firewall

import (
	"fmt"
	"math/bits"
	"strconv"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"twill/internal/netfilter/nftable"
	"twill/internal/node/layout"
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

// AddDNAT adds an engine's table, twill-<name>, which translates each route as translate says. That must
// give the same answer for a route until the route has gone.
//
// Each target is given slots in proportion to its weight, in a map keyed by frontend and slot.
// A rule's random number has a fixed range, so there is a rule for each distinct count of slots,
// and a set of the frontends that have that count.
func (f *Firewall) AddDNAT(name string, translate func(*svc.Route) Translation) {
	f.setEngine(name, func() *table { return f.dnatTable(layout.EngineTable(name), translate) })
}

func (f *Firewall) dnatTable(name string, translate func(*svc.Route) Translation) *table {
	t := nftable.NewTable[*svc.Route](name)
	t.Unordered(recallChain(inside), inside, recallChain(anyone), anyone)
	t.Chain(recallChain(inside), inside, recallChain(anyone), anyone)
	t.Hook("prerouting", nftables.ChainTypeNAT, nftables.ChainHookPrerouting, priorityDNAT)
	t.Hook("output", nftables.ChainTypeNAT, nftables.ChainHookOutput, priorityDNAT)
	send := func(from, client, purpose string, match ...nftable.Clause) {
		t.Rule(from, purpose, nftable.Join(match...), nftable.Jump(recallChain(client)))
		t.Rule(from, purpose, nftable.Join(match...), nftable.Jump(client))
	}
	send("output", inside, "the node is an inside client")
	affinity, cache := newAffinity(t, translate), slotCache{}
	t.Tidy = func(gone, come []*svc.Route, synced bool) func(key, value []byte) bool {
		cache.tidy(gone, come, synced)
		return affinity.sweep(gone, come, synced)
	}
	for _, family := range f.families {
		send("prerouting", inside, "its pods are inside clients", family.Only(), family.Saddr.Within(family.subnet))
		for _, client := range []string{inside, anyone} {
			each(t, family, func(r *svc.Route, key string, emit func(element)) {
				translation := translate(r)
				targets := translation.Targets
				if client == inside {
					targets = translation.Inside
				}
				if len(targets) == 0 {
					return
				}
				endpoints := cache.fill(targets)
				slots := slotsMap(t, family, client, endpoints.Len())
				emit(element{Set: slots, Key: key, Array: endpoints})
				emit(element{Set: pickSet(t, family, slots, client, uint32(endpoints.Len()), translation.Hash), Key: key})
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
func slotsMap(t *table, family family, client string, count int) *nftable.Set {
	const small = 32
	band := strconv.Itoa(count)
	if count > small {
		band = "to-" + strconv.Itoa(1<<bits.Len(uint(count-1)))
	}
	return t.OnDemand(client+family.suffix+"-slots-"+band, func(s *nftable.Set) {
		s.Key = nftable.TypeOf(append(family.frontend(), nftable.Field{Kind: nftables.TypeInteger})...)
		s.Data = nftable.TypeOf(family.endpoint()...)
		daddr := nftable.Daddr6Term
		if family.network.Addr().Is4() {
			daddr = nftable.Daddr4Term
		}
		s.Declaration = nftable.Declare(
			nftable.Concat(daddr, nftable.ProtocolTerm, nftable.DportTerm, nftable.NumberTerm),
			nftable.Concat(daddr, nftable.DportTerm))
	})
}

// pickSet returns the set of the frontends that have one count of slots.
func pickSet(t *table, family family, slots *nftable.Set, client string, count uint32, hash bool) *nftable.Set {
	how := "random"
	if hash {
		how = "hash"
	}
	return t.OnDemand(fmt.Sprintf("%s%s-%s-%d", client, family.suffix, how, count), func(s *nftable.Set) {
		slot := nftable.Field{Kind: nftables.TypeInteger, Load: func(r uint32) nftable.Clause {
			if hash {
				return append(family.Saddr.Load(r), &expr.Hash{
					Type:           expr.HashTypeJenkins,
					SourceRegister: r,
					DestRegister:   r,
					Length:         family.Saddr.Kind.Bytes,
					Modulus:        count,
					Seed:           hashSeed,
				})
			}
			const random = 1 // NFT_NG_RANDOM
			return nftable.Clause{&expr.Numgen{Type: random, Register: r, Modulus: count}}
		}}
		s.Key = nftable.TypeOf(family.frontend()...)
		s.Rules = []nftable.Rule{nftable.NewRule(client, fmt.Sprintf("one of %d slots, by %s", count, how),
			family.Only(), s.Has(family.frontend()...), family.DNAT(slots.Lookup(append(family.frontend(), slot)...)))}
	})
}
