package firewall

import (
	"errors"
	"fmt"
	"hash/fnv"
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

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
	return pool{r.Owner, r.ServicePort, r.Frontend.Protocol, r.Frontend.Addr.Addr().Is4(), r.LocalOnly && !inside, r.AffinitySeconds}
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
	t.committed = a.sweep
	t.chain("remember")
	t.hook("remember-prerouting", nftables.ChainTypeFilter, nftables.ChainHookPrerouting, priorityRemember)
	t.hook("remember-output", nftables.ChainTypeFilter, nftables.ChainHookOutput, priorityRemember)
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
		number := string(hostOrder(n | 1<<31))
		if _, taken := a.pools[number]; !taken {
			a.numbers[p], a.pools[number] = number, p
			return number
		}
	}
}

func (a *affinity) emit(family family, chain string, p pool, frontend string, emit func(element)) {
	t, number := a.table, a.number(p)
	carried := meta(nftables.TypeClassID, expr.MetaKeyPRIORITY)
	chosen := t.onDemand("chosen"+family.suffix, func(s *set) {
		s.key, s.data, s.learned, s.limit = typeOf(family.saddr, carried), typeOf(family.endpoint()...), true, maxLearned
		for _, hook := range []string{"remember-prerouting", "remember-output"} {
			s.rules = append(s.rules, newRule(hook, "a new connection may carry a pool's number", isNew(), family.only(), jump("remember")))
		}
	})
	pools := t.onDemand(chain+family.suffix+"-pools", func(s *set) {
		s.key, s.data = typeOf(family.frontend()...), carried.kind
		s.rules = []rule{newRule(recallChain(chain), "a client's earlier endpoint", family.only(),
			setMeta(expr.MetaKeyPRIORITY, mapped(s, family.frontend()...)), family.dnat(mapped(chosen, family.saddr, carried)))}
	})
	timed := t.onDemand(fmt.Sprintf("timeout%s-%d", family.suffix, p.seconds), func(s *set) {
		key, dataRegister := load(firstRegister, family.saddr, carried)
		data, _ := load(dataRegister, family.endpoint()...)
		remember := clause{&expr.Dynset{
			Operation: unix.NFT_DYNSET_OP_UPDATE, SetName: chosen.name, SrcRegKey: firstRegister, SrcRegData: dataRegister,
			Timeout: time.Duration(p.seconds) * time.Second,
		}}
		s.key, s.shared = carried.kind, true
		s.rules = []rule{newRule("remember", fmt.Sprintf("keep the endpoint for %d s", p.seconds), family.only(), member(s, carried),
			key, data, remember, setMeta(expr.MetaKeyPRIORITY, constant(carried.kind, hostOrder(0))))}
	})
	emit(element{set: chosen})
	emit(element{pools, frontend, number})
	emit(element{set: timed, key: number})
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
			endpoints := map[string]bool{}
			for _, t := range targets {
				endpoints[endpointValue(t.Addr)] = true
			}
			offers[a.number(poolOf(r, i == 0))] = endpoints
		}
	}
	return offers
}

// sweep forgets the clients of endpoints that are no longer chosen. It runs once the new rules are
// live, or such a client's next connection would be remembered again.
func (a *affinity) sweep(conn *nftables.Conn, gone, come []*svc.Route) error {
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
	if len(shrunk) == 0 && !a.table.synced {
		return nil
	}
	var errs []error
	for _, s := range a.table.sets {
		if s.learned && s.present {
			errs = append(errs, a.forget(conn, s, func(number, endpoint string) bool {
				return (a.table.synced || shrunk[number]) && !now[number][endpoint]
			}))
		}
	}
	return errors.Join(errs...)
}

func (a *affinity) inUse(number string) bool {
	for _, suffix := range []string{"4", "6"} {
		timed := a.table.sets[fmt.Sprintf("timeout%s-%d", suffix, a.pools[number].seconds)]
		if a.table.holders[element{set: timed, key: number}] > 0 {
			return true
		}
	}
	return false
}

func (a *affinity) forget(conn *nftables.Conn, s *set, stale func(number, endpoint string) bool) error {
	chosen := a.table.nftSet(s)
	elements, err := readElements(chosen)
	if err != nil {
		return err
	}
	var keys, whole []nftables.SetElement
	for _, e := range elements {
		if stale(string(e.Key[len(e.Key)-4:]), string(e.Val)) {
			keys, whole = append(keys, nftables.SetElement{Key: e.Key}), append(whole, nftables.SetElement{Key: e.Key, Val: e.Val})
		}
	}
	// Adding them first keeps one that has just expired from failing the removal of all.
	for _, step := range []struct {
		queue    func(*nftables.Set, []nftables.SetElement) error
		elements []nftables.SetElement
	}{{conn.SetAddElements, whole}, {conn.SetDeleteElements, keys}} {
		for chunk := range slices.Chunk(step.elements, elementsPerCall) {
			if err := step.queue(chosen, chunk); err != nil {
				return err
			}
		}
	}
	return conn.Flush()
}
