package firewall

import (
	"fmt"
	"hash/fnv"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"twill/internal/netfilter/nftable"
	"twill/svc"
)

// maxLearned is how many clients' choices one family remembers. Further clients are served
// without affinity.
const maxLearned = 1<<20 - 1

// A pool is the frontends of one service port that choose among the same endpoints. A client keeps
// its endpoint across all of them.
type pool struct {
	owner     svc.ID
	port      uint16
	protocol  svc.Protocol
	is4       bool
	localOnly bool
	seconds   uint32
}

func poolOf(r *svc.Route, inside bool) pool {
	return pool{
		owner:     r.Owner,
		port:      r.ServicePort,
		protocol:  r.Frontend.Protocol,
		is4:       r.Frontend.Addr.Addr().Is4(),
		localOnly: r.LocalOnly && !inside,
		seconds:   r.AffinitySeconds,
	}
}

// affinity keeps clients on their endpoints.
//
// A new connection's frontend gives the number of its pool, and client and pool give the endpoint,
// if one is remembered. After DNAT, a rule for each timeout in use remembers the outcome. From one
// step to the next the number rides in the packet's priority: a mark has no room for it, and nft
// cannot list a rule that feeds one look-up into another.
type affinity struct {
	table     *table
	translate func(*svc.Route) Translation
	// numbers and pools are each other's inverse.
	numbers map[pool]string
	pools   map[string]pool
}

// recallChain names the chain that comes before a kind of client's own.
func recallChain(client string) string { return "recall-" + client }

func newAffinity(t *table, translate func(*svc.Route) Translation) *affinity {
	a := &affinity{t, translate, map[pool]string{}, map[string]pool{}}
	t.Unordered("remember", "remember-prerouting", "remember-output")
	t.Chain("remember")
	t.Hook("remember-prerouting", nftables.ChainTypeFilter, nftables.ChainHookPrerouting, priorityRemember)
	t.Hook("remember-output", nftables.ChainTypeFilter, nftables.ChainHookOutput, priorityRemember)
	return a
}

// number comes from a hash, so that it is the same after a restart. The top bit keeps it apart
// from the priorities that sockets have.
func (a *affinity) number(p pool) string {
	if number, ok := a.numbers[p]; ok {
		return number
	}
	hash := fnv.New32a()
	fmt.Fprint(hash, p)
	for n := hash.Sum32(); ; n++ {
		number := string(nftable.HostOrder(n | 1<<31))
		if _, taken := a.pools[number]; !taken {
			a.numbers[p], a.pools[number] = number, p
			return number
		}
	}
}

func (a *affinity) emit(family family, chain string, p pool, frontend string, emit func(element)) {
	t, number := a.table, a.number(p)
	carried, chosen := poolNumber(), choicesOf(t, family)
	pools := t.OnDemand(chain+family.suffix+"-pools", func(s *nftable.Set) {
		s.Key, s.Data = nftable.TypeOf(family.frontend()...), carried.Kind
		// nft loads a DNAT to a port only if its rule names the protocol, or the port is in the map's key.
		for _, protocol := range protocols {
			s.Rules = append(s.Rules, nftable.NewRule(recallChain(chain), "a client's earlier endpoint",
				nftable.Protocol().Equals(protocol.Number()), family.Only(),
				nftable.SetMeta(expr.MetaKeyPRIORITY, s.Lookup(family.frontend()...)),
				family.DNAT(chosen.recall())))
		}
	})
	timed := t.OnDemand(fmt.Sprintf("timeout%s-%d", family.suffix, p.seconds), func(s *nftable.Set) {
		s.Key, s.Shared = carried.Kind, true
		s.Rules = []nftable.Rule{nftable.NewRule("remember", fmt.Sprintf("keep the endpoint for %d s", p.seconds),
			family.Only(), s.Has(carried), chosen.remember(time.Duration(p.seconds)*time.Second),
			nftable.SetMeta(expr.MetaKeyPRIORITY, nftable.Constant(carried.Kind, nftable.HostOrder(0))))}
	})
	for _, part := range chosen.parts {
		emit(element{Set: part.set})
	}
	emit(element{Set: pools, Key: frontend, Value: number})
	emit(element{Set: timed, Key: number})
}

// offered returns the endpoints of each pool among some routes, by the pool's number.
func (a *affinity) offered(routes []*svc.Route) map[string]map[string]bool {
	offers := map[string]map[string]bool{}
	for _, r := range routes {
		if r.AffinitySeconds == 0 {
			continue
		}
		translation := a.translate(r)
		for i, targets := range [...][]svc.Target{translation.Inside, translation.Targets} {
			if !translation.Affinity || len(targets) == 0 {
				continue
			}
			number := a.number(poolOf(r, i == 0))
			if offers[number] != nil {
				continue // The frontends of a pool have the same endpoints.
			}
			endpoints := make(map[string]bool, len(targets))
			for _, t := range targets {
				endpoints[endpointValue(t.Addr)] = true
			}
			offers[number] = endpoints
		}
	}
	return offers
}

// sweep picks out the clients of endpoints that are no longer chosen. It runs once the new rules are
// live, or such a client's next connection would be remembered again.
func (a *affinity) sweep(gone, come []*svc.Route, synced bool) (stale func(key, endpoint []byte) bool) {
	before, now := a.offered(gone), a.offered(come)
	shrunk := map[string]bool{}
	for number, endpoints := range before {
		if a.inUse(number) && now[number] == nil {
			continue // The pool lost a frontend, and its others are as they were.
		}
		for endpoint := range endpoints {
			shrunk[number] = shrunk[number] || !now[number][endpoint]
		}
		if !shrunk[number] {
			delete(shrunk, number)
		}
		if now[number] == nil {
			delete(a.numbers, a.pools[number])
			delete(a.pools, number)
		}
	}
	if len(shrunk) == 0 && !synced {
		return nil
	}
	return func(key, endpoint []byte) bool {
		number := string(key[len(key)-4:])
		return (synced || shrunk[number]) && !now[number][string(endpoint)]
	}
}

func (a *affinity) inUse(number string) bool {
	for _, suffix := range []string{"4", "6"} {
		timed := a.table.Set(fmt.Sprintf("timeout%s-%d", suffix, a.pools[number].seconds))
		if a.table.Needs(element{Set: timed, Key: number}) {
			return true
		}
	}
	return false
}
