package repair

import (
	"cmp"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"
)

const (
	// A fight is fightLength repairs of one thing, each undone within quickly.
	fightLength = 20
	quickly     = 2 * time.Second
	// The pause before the next repair then doubles, from firstRest to longestRest.
	firstRest   = time.Second
	longestRest = 30 * time.Second
	// calm is how long a repair must last for the fight to be over.
	calm = 10 * time.Second
)

// A Keeper logs and counts repairs, and says when they must wait: for an operator, or in a fight with
// another program. It is safe for concurrent use.
type Keeper struct {
	log   *slog.Logger
	count func(Kind)

	mu          sync.Mutex
	pausedUntil time.Time
	// streaks holds what was repaired of late, and fights those of them that are being fought over.
	streaks, fights map[object]*streak
	pruned          time.Time
}

type object struct {
	kind Kind
	name string
}

type streak struct {
	repairs int
	last    time.Time
	// rest is zero until it is a fight.
	rest time.Duration
}

func (s *streak) over() bool {
	if s.rest > 0 {
		return time.Since(s.last) > s.rest+calm
	}
	return time.Since(s.last) > quickly
}

// NewKeeper returns one that has count hear of every repair.
func NewKeeper(log *slog.Logger, count func(Kind)) *Keeper {
	return &Keeper{log: log, count: count, streaks: map[object]*streak{}, fights: map[object]*streak{}}
}

// Repaired is a Witness.
func (k *Keeper) Repaired(kind Kind, name string) bool {
	k.count(kind)
	k.mu.Lock()
	defer k.mu.Unlock()
	if time.Since(k.pruned) > quickly {
		maps.DeleteFunc(k.streaks, func(_ object, s *streak) bool { return s.over() })
		k.pruned = time.Now()
	}
	o := object{kind, name}
	s := k.streaks[o]
	if s == nil || s.over() {
		s = new(streak)
		k.streaks[o] = s
	}
	s.repairs++
	s.last = time.Now()
	switch {
	case s.repairs < fightLength:
		k.log.Warn("repaired", "kind", kind, "object", name)
	case s.repairs == fightLength:
		s.rest, k.fights[o] = firstRest, s
		k.log.Warn("another program keeps undoing a repair, so it will be made less often", "kind", kind, "object", name)
	default:
		s.rest = min(2*s.rest, longestRest)
	}
	return true
}

// Pause holds all repairs for a time, in place of any earlier pause.
func (k *Keeper) Pause(d time.Duration) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.pausedUntil = time.Now().Add(d)
	k.log.Warn("repairs paused", "for", d)
}

// PausedFor returns how long the pause will still last.
func (k *Keeper) PausedFor() time.Duration {
	k.mu.Lock()
	defer k.mu.Unlock()
	return max(time.Until(k.pausedUntil), 0)
}

// Holds reports whether repairs to any thing of some kinds must wait.
func (k *Keeper) Holds(kinds ...Kind) bool {
	return k.holds(func(o object) bool { return slices.Contains(kinds, o.kind) })
}

// HoldsOne is Holds for a thing that can be repaired by itself.
func (k *Keeper) HoldsOne(kind Kind, name string) bool {
	return k.holds(func(o object) bool { return o == object{kind, name} })
}

func (k *Keeper) holds(meant func(object) bool) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	for o, s := range k.fights {
		if meant(o) && time.Since(s.last) < s.rest {
			return true
		}
	}
	return time.Now().Before(k.pausedUntil)
}

// Warnings says, for people, what is being held.
func (k *Keeper) Warnings() (texts []string) {
	if left := k.PausedFor(); left > 0 {
		texts = append(texts, fmt.Sprintf("repairs are paused for another %s; end that with `twill pause --for 0`", left.Round(time.Second)))
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	maps.DeleteFunc(k.fights, func(_ object, s *streak) bool { return s.over() })
	for _, o := range slices.SortedFunc(maps.Keys(k.fights), func(a, b object) int { return cmp.Or(cmp.Compare(a.kind, b.kind), cmp.Compare(a.name, b.name)) }) {
		texts = append(texts, fmt.Sprintf("another program keeps changing twill's %s %s, which is now repaired only every %s; have that program leave it alone", o.kind, o.name, k.fights[o].rest))
	}
	return texts
}
