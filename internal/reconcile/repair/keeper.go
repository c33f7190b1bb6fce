package repair

import (
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"twill/internal/reconcile/publish"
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
	log    *slog.Logger
	paused publish.Signal

	mu          sync.Mutex
	counts      map[Kind]uint64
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

// NewKeeper returns one that holds nothing back.
func NewKeeper(log *slog.Logger) *Keeper {
	return &Keeper{log: log, counts: map[Kind]uint64{}, streaks: map[object]*streak{}, fights: map[object]*streak{}}
}

// Allows is a Witness, for a caller that asks again by itself.
func (k *Keeper) Allows(kind Kind, name string) bool { return k.Ask(kind, name) == 0 }

// Ask returns how long the repair of a thing must wait. If that is 0, the repair counts as made.
func (k *Keeper) Ask(kind Kind, name string) (wait time.Duration) {
	k.mu.Lock()
	defer k.mu.Unlock()
	o := object{kind, name}
	wait = time.Until(k.pausedUntil)
	if s := k.fights[o]; s != nil {
		wait = max(wait, s.rest-time.Since(s.last))
	}
	if wait > 0 {
		return wait
	}
	k.recordLocked(o)
	return 0
}

func (k *Keeper) recordLocked(o object) {
	k.counts[o.kind]++
	if time.Since(k.pruned) > quickly {
		maps.DeleteFunc(k.streaks, func(_ object, s *streak) bool { return s.over() })
		k.pruned = time.Now()
	}
	s := k.streaks[o]
	if s == nil || s.over() {
		s = new(streak)
		k.streaks[o] = s
	}
	s.repairs++
	s.last = time.Now()
	switch {
	case s.repairs < fightLength:
		k.log.Warn("repaired", "kind", o.kind, "object", o.name)
	case s.repairs == fightLength:
		s.rest, k.fights[o] = firstRest, s
		k.log.Warn("another program keeps undoing a repair, so it will be made less often", "kind", o.kind, "object", o.name)
	default:
		s.rest = min(2*s.rest, longestRest)
	}
}

// Counts returns how many repairs of each kind have been made.
func (k *Keeper) Counts() map[Kind]uint64 {
	k.mu.Lock()
	defer k.mu.Unlock()
	return maps.Clone(k.counts)
}

// Notify has wake called whenever an operator begins or ends a pause.
func (k *Keeper) Notify(wake func()) { k.paused.Notify(wake) }

// Pause holds all repairs for a time, in place of any earlier pause.
func (k *Keeper) Pause(d time.Duration) {
	k.mu.Lock()
	k.pausedUntil = time.Now().Add(d)
	k.mu.Unlock()
	k.log.Warn("repairs paused", "for", d)
	k.paused.Raise()
}

// PausedFor returns how long the pause will still last.
func (k *Keeper) PausedFor() time.Duration {
	k.mu.Lock()
	defer k.mu.Unlock()
	return max(time.Until(k.pausedUntil), 0)
}

// Warnings says, for people, what is being held.
func (k *Keeper) Warnings() (texts []string) {
	if left := k.PausedFor(); left > 0 {
		texts = append(texts, fmt.Sprintf("repairs are paused for another %s; end that with `twill pause --for 0`", left.Round(time.Second)))
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	maps.DeleteFunc(k.fights, func(_ object, s *streak) bool { return s.over() })
	var fights []string
	for o, s := range k.fights {
		fights = append(fights, fmt.Sprintf("another program keeps changing twill's %s %s, which is now repaired only every %s; "+
			"have that program leave it alone", o.kind, o.name, s.rest))
	}
	slices.Sort(fights)
	return append(texts, fights...)
}
