package firewall

import (
	"hash/fnv"
	"maps"
	"math"
	"math/rand/v2"
	"slices"

	"twill/internal/netfilter/nftable"
	"twill/svc"
)

// maxSlots bounds the elements that one frontend's weights become, unless it has so many targets
// that this would leave fewer than four for each. Shares that need more are rounded.
const maxSlots = 1024

func slotLimit(targets int) int { return max(maxSlots, 4*targets) }

// shares returns how many slots each target has.
func shares(targets []svc.Target) []int {
	divisor, total := 0, 0
	for _, t := range targets {
		total += int(t.Weight)
		for w := int(t.Weight); w != 0; {
			divisor, w = w, divisor%w
		}
	}
	limit := slotLimit(len(targets))
	counts := make([]int, len(targets))
	for i, t := range targets {
		counts[i] = int(t.Weight) / divisor
		if total/divisor > limit {
			counts[i] = max(1, (int(t.Weight)*limit+total/2)/total)
		}
	}
	return counts
}

// weighFor gives the targets weights for which shares returns the counts.
//
// The counts themselves will do, unless they were rounded: then they may have a common divisor, or exceed the
// limit. So it takes back the rounding evenly, and looks for a scale at which the result rounds as before.
func weighFor(targets []svc.Target, counts []int) {
	fits := func(weight func(i int) float64) bool {
		for i := range targets {
			targets[i].Weight = uint16(min(max(1, math.Round(weight(i))), math.MaxUint16))
		}
		return slices.Equal(shares(targets), counts)
	}
	plain := func(i int) float64 { return float64(counts[i]) }
	if fits(plain) {
		return
	}
	excess := -slotLimit(len(counts))
	for _, count := range counts {
		excess += count
	}
	// Rounding adds at most half a slot, or a whole one to a target that would have had none.
	room := func(count int) float64 {
		if count == 1 && excess > 0 {
			return 1
		}
		return 0.5
	}
	allRoom := 0.0
	for _, count := range counts {
		allRoom += room(count)
	}
	exact := make([]float64, len(counts))
	for i, count := range counts {
		exact[i] = float64(count) - float64(excess)*room(count)/allRoom
	}
	largest := slices.Index(exact, slices.Max(exact))
	for attempt := range 2 * maxSlots {
		scale := float64(math.MaxUint16-attempt/2) / exact[largest]
		if fits(func(i int) float64 {
			if i == largest {
				return exact[i]*scale - float64(attempt%2) // One less breaks a common divisor.
			}
			return exact[i] * scale
		}) {
			return
		}
	}
	fits(plain)
}

// A slotCache remembers the slots of long lists of targets, by the list's first element. The frontends of a
// service's port share one list, and it is needed again when they go.
type slotCache map[*svc.Target]filledSlots

type filledSlots struct {
	targets   int
	endpoints *nftable.Array
}

// longList is the count of targets from which remembering their slots is worth the memory.
const longList = 64

func (c slotCache) fill(targets []svc.Target) *nftable.Array {
	if len(targets) < longList {
		return nftable.NewArray(fillSlots(targets))
	}
	if c[&targets[0]].targets != len(targets) {
		c[&targets[0]] = filledSlots{len(targets), nftable.NewArray(fillSlots(targets))}
	}
	return c[&targets[0]].endpoints
}

// tidy forgets the lists that have gone. After a Sync, come holds all routes.
func (c slotCache) tidy(gone, come []*svc.Route, synced bool) {
	if len(c) == 0 {
		return
	}
	left, kept := longLists(gone), longLists(come)
	if synced {
		maps.DeleteFunc(c, func(list *svc.Target, _ filledSlots) bool { return !kept[list] })
	}
	for list := range left {
		if !kept[list] {
			delete(c, list)
		}
	}
}

func longLists(routes []*svc.Route) map[*svc.Target]bool {
	lists := map[*svc.Target]bool{}
	for _, r := range routes {
		for _, targets := range [...][]svc.Target{r.Targets, r.Inside} {
			if len(targets) >= longList {
				lists[&targets[0]] = true
			}
		}
	}
	return lists
}

// fillSlots returns the endpoint of each slot, as a map's value.
//
// The result depends on the targets alone, so a restart finds nothing to change. In plain order,
// one target that leaves would move all those after it. Instead each takes the first free slots in
// a sequence of its own, and a change among a thousand moves a few dozen.
func fillSlots(targets []svc.Target) []string {
	counts, total := shares(targets), 0
	for _, count := range counts {
		total += count
	}
	slots := make([]string, total)
	for i, t := range targets {
		endpoint, hash := endpointValue(t.Addr), fnv.New64a()
		hash.Write([]byte(endpoint))
		sequence := rand.NewPCG(hash.Sum64(), hashSeed)
		for left := counts[i]; left > 0; {
			if slot := consistentHash(sequence.Uint64(), total); slots[slot] == "" {
				slots[slot] = endpoint
				left--
			}
		}
	}
	return slots
}

// consistentHash takes a key to a number below n, which one more in n changes for one key in n. It
// is the jump hash of Lamping and Veach: the key seeds a series of ever higher numbers.
func consistentHash(key uint64, n int) (last int) {
	series := rand.NewPCG(key, hashSeed)
	for {
		uniform := float64(series.Uint64()>>11+1) / (1 << 53)
		next := float64(last+1) / uniform
		if next >= float64(n) {
			return last
		}
		last = int(next)
	}
}
