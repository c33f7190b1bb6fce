package names

import (
	"net/netip"
	"slices"
	"sync"
	"time"
)

const (
	// silence is how long a resolver may leave every query unanswered before others are asked first.
	silence = 500 * time.Millisecond
	// retrial is how often a silent resolver is given a copy of a query, to see whether it is back.
	retrial = time.Second
)

// upstreams remembers which resolvers answer, so that a dead one does not hold up every query. It is safe for
// concurrent use, and the zero value is ready.
type upstreams struct {
	mu sync.Mutex
	// waiting holds the resolvers that have been asked since their last answer.
	waiting map[netip.Addr]*wait
}

type wait struct{ since, lastTrial time.Time }

// order returns resolvers in the order in which to ask them, and those of the silent ones that are due for a trial.
func (u *upstreams) order(resolvers []netip.Addr) (ordered, trials []netip.Addr) {
	u.mu.Lock()
	defer u.mu.Unlock()
	var silent []netip.Addr
	for _, addr := range resolvers {
		if w := u.waiting[addr]; w == nil || time.Since(w.since) < silence {
			ordered = append(ordered, addr)
		} else {
			silent = append(silent, addr)
		}
	}
	for _, addr := range silent {
		if w := u.waiting[addr]; len(ordered) > 0 && time.Since(w.lastTrial) >= retrial {
			w.lastTrial = time.Now()
			trials = append(trials, addr)
		}
	}
	return slices.Concat(ordered, silent), trials
}

func (u *upstreams) asked(resolver netip.Addr) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.waiting == nil {
		u.waiting = map[netip.Addr]*wait{}
	}
	if u.waiting[resolver] == nil {
		u.waiting[resolver] = &wait{since: time.Now()}
	}
}

func (u *upstreams) answered(resolver netip.Addr) {
	u.mu.Lock()
	defer u.mu.Unlock()
	delete(u.waiting, resolver)
}
