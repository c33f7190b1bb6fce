package publish

import (
	"flag"
	"maps"
	"testing"

	"pgregory.net/rapid"
)

func TestACursorFollowsAMapThatWakesOnlyForChanges(t *testing.T) {
	// Each run tries the same cases, unless -rapid.seed asks for others.
	if seed := flag.Lookup("rapid.seed").Value; seed.String() == "0" {
		if err := seed.Set("1"); err != nil {
			t.Fatal(err)
		}
	}
	rapid.Check(t, func(t *rapid.T) {
		var m MapVar[int, int]
		small := rapid.IntRange(0, 4)
		model, seen, woken := map[int]int{}, map[int]int{}, false
		var cursor *Cursor[int, int]
		m.Notify(func() { woken = true })
		write := func(t *rapid.T) {
			before, extent := maps.Clone(model), m.Extent()
			c := Change[int, int]{
				Put:     rapid.MapOf(small, small).Draw(t, "put"),
				Deleted: rapid.SliceOf(small).Draw(t, "deleted"),
				Extent:  Extent(rapid.IntRange(0, 2).Draw(t, "extent")),
			}
			woken = false
			if rapid.Bool().Draw(t, "replace") {
				m.Replace(c.Put, c.Extent)
				clear(model)
			} else {
				m.Apply(c)
			}
			for _, key := range c.Deleted {
				delete(model, key)
			}
			maps.Copy(model, c.Put)
			if woken != (!maps.Equal(before, model) || extent != c.Extent) {
				t.Fatalf("woken is %v after %v became %v", woken, before, model)
			}
		}
		read := func(t *rapid.T) {
			if cursor == nil {
				cursor = m.Follow()
			}
			c := cursor.Next()
			for _, key := range c.Deleted {
				delete(seen, key)
			}
			maps.Copy(seen, c.Put)
			if !maps.Equal(seen, model) || c.Extent != m.Extent() || !cursor.Next().Empty() {
				t.Fatalf("the reader has %v, want %v and nothing more to read", seen, model)
			}
		}
		t.Repeat(map[string]func(*rapid.T){"write": write, "read": read})
	})
}

func TestASelectionWakesOnlyForItsPart(t *testing.T) {
	var whole Var[string]
	length, wakes := Select(&whole.Value, func(s string) int { return len(s) }), 0
	length.Notify(func() { wakes++ })
	for _, s := range []string{"", "a", "b", "cd"} {
		whole.Set(s)
	}
	if wakes != 3 || length.Last() != 2 {
		t.Errorf("got %d after %d wake-ups, want 2 after 3", length.Last(), wakes)
	}
	whole.Withdraw()
	if _, known := length.Get(); known {
		t.Error("the part outlasts the whole")
	}
}
