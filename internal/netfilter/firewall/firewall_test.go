package firewall

import (
	"math"
	"net/netip"
	"slices"
	"testing"

	"github.com/google/nftables"
	"pgregory.net/rapid"

	"twill/svc"
)

func TestSharesFollowWeights(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var targets []svc.Target
		weights, slots := 0.0, 0.0
		for _, w := range rapid.SliceOfN(rapid.Uint16Min(1), 1, 20).Draw(t, "weights") {
			targets, weights = append(targets, svc.Target{Weight: w}), weights+float64(w)
		}
		counts := shares(targets)
		for _, count := range counts {
			slots += float64(count)
		}
		for i, count := range counts {
			if got, want := float64(count)/slots, float64(targets[i].Weight)/weights; count < 1 || math.Abs(got-want) > 0.02 || slots > maxSlots+20 {
				t.Fatalf("target %d has %d of %v slots, want a share of %.3f", i, count, slots, want)
			}
		}
	})
	if got := shares([]svc.Target{{Weight: 10}, {Weight: 20}, {Weight: 70}}); [3]int(got) != [3]int{1, 2, 7} {
		t.Errorf("weights 10, 20 and 70 have %v slots", got)
	}
}

func TestWeightsAreFoundForAnyShares(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var targets []svc.Target
		for _, w := range rapid.SliceOfN(rapid.Uint16Min(1), 1, 40).Draw(t, "weights") {
			targets = append(targets, svc.Target{Weight: w})
		}
		counts := shares(targets)
		weighFor(targets, counts)
		if got := shares(targets); !slices.Equal(got, counts) {
			t.Fatalf("the weights %v give %v slots, want %v", targets, got, counts)
		}
	})
}

func TestSlotsOfALongListAreFilledOnceAndForgottenWithIt(t *testing.T) {
	route := func() *svc.Route {
		r := new(svc.Route)
		for port := range uint16(longList) {
			r.Targets = append(r.Targets, svc.Target{Addr: netip.AddrPortFrom(netip.IPv6Loopback(), port), Weight: 1})
		}
		return r
	}
	cache, old, current := slotCache{}, route(), route()
	if first := cache.fill(old.Targets); first != cache.fill(old.Targets) || first.Len() != longList {
		t.Error("the slots were filled twice, or wrongly")
	}
	cache.fill(current.Targets)
	cache.tidy([]*svc.Route{old}, []*svc.Route{current}, false)
	if len(cache) != 1 || cache[&current.Targets[0]].targets == 0 {
		t.Errorf("after an update, %d lists are remembered", len(cache))
	}
	cache.tidy(nil, nil, true)
	if len(cache) != 0 {
		t.Errorf("after a Sync of nothing, %d lists are remembered", len(cache))
	}
}

func FuzzRecoveredSet(f *testing.F) {
	key := frontendKey(svc.Frontend{Addr: netip.MustParseAddrPort("10.0.0.1:53")})
	f.Add("anyone4-slots-to-64", []byte(key+"\x00\x00\x00\x00"), []byte(endpointValue(netip.MustParseAddrPort("10.0.0.2:53"))))
	f.Add("allowed4-24", []byte(key+"\x0a\x00\x00\x00"), []byte{})
	f.Fuzz(func(t *testing.T, name string, key, value []byte) {
		remnants, timeouts := map[svc.Frontend]*remnant{}, map[string]uint32{}
		readSet(name, []nftables.SetElement{{Key: key, Val: value}}, remnants, timeouts)
		for _, m := range remnants {
			m.listed = true
			if m.finish(timeouts) && len(m.route.Targets)+len(m.route.Inside)+len(m.route.SourceRanges) > 0 {
				t.Fatalf("one element made the route %+v", m.route)
			}
		}
	})
}

func TestOneChangeMovesFewSlots(t *testing.T) {
	var targets []svc.Target
	for i := range 1001 {
		targets = append(targets, svc.Target{Addr: netip.AddrPortFrom(netip.MustParseAddr("10.0.0.1"), uint16(i)), Weight: 1})
	}
	before := fillSlots(targets[:1000])
	for name, changed := range map[string][]svc.Target{"add": targets, "replace": targets[1:], "remove": targets[1:1000]} {
		after, moved := fillSlots(changed), 0
		for i := range min(len(before), len(after)) {
			if before[i] != after[i] {
				moved++
			}
		}
		if distinct := len(slices.Compact(slices.Sorted(slices.Values(after)))); moved > 100 || distinct != len(changed) {
			t.Errorf("%s: %d slots moved, and %d of %d targets have one", name, moved, distinct, len(changed))
		}
	}
}

func TestMarksIn(t *testing.T) {
	if got, err := MarksIn(0x1005); err != nil || got != (Marks{0x1, 0x4, 0x1000}) {
		t.Errorf("got %+v, %v", got, err)
	}
	for _, mask := range []uint32{0, 0x3, 0xf, 0x4003, 0x10003} {
		if _, err := MarksIn(mask); err == nil {
			t.Errorf("the mask %#x was taken", mask)
		}
	}
}

func FuzzFrontendKey(f *testing.F) {
	f.Add([]byte(frontendKey(svc.Frontend{Addr: netip.MustParseAddrPort("10.0.0.1:53"), Protocol: svc.UDP})))
	f.Add([]byte(frontendKey(svc.Frontend{Addr: netip.MustParseAddrPort("[fd00::1]:443")})))
	f.Fuzz(func(t *testing.T, key []byte) {
		if frontend, ok := parseFrontend(key); ok {
			if again, _ := parseFrontend([]byte(frontendKey(frontend))); again != frontend {
				t.Fatalf("%s came back as %s", frontend, again)
			}
		}
	})
}
