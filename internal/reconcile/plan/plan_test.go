package plan

import (
	"maps"
	"testing"

	"pgregory.net/rapid"
)

func TestAPlanConvergesWithNoNeedlessStep(t *testing.T) {
	states := rapid.MapOf(rapid.IntRange(0, 9), rapid.IntRange(0, 2))
	rapid.Check(t, func(t *rapid.T) {
		have, want := states.Draw(t, "have"), states.Draw(t, "want")
		p := Diff(have, want)
		for key, value := range p.Put {
			if old, ok := have[key]; ok && old == value {
				t.Fatalf("the plan rewrites %d, which is right", key)
			}
			have[key] = value
		}
		for key := range p.Delete {
			delete(have, key)
		}
		if !maps.Equal(have, want) || !Diff(have, want).Empty() {
			t.Fatalf("after the plan: %v, want %v", have, want)
		}
	})
}
