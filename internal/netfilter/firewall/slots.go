package firewall

import (
	"hash/fnv"
	"math/rand/v2"

	"twill/svc"
)

// maxSlots bounds the elements that one frontend's weights become, unless it has so many targets
// that this would leave fewer than four for each. Shares that need more are rounded.
const maxSlots = 1024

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
