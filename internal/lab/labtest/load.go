package labtest

import (
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"twill/internal/lab"
	"twill/svc"
)

// A Load makes requests at a steady rate until it is stopped.
type Load struct {
	Done, Failed atomic.Int64

	firstError atomic.Pointer[error]
	slowest    atomic.Int64
	// flying is held for reading by each request while it lasts.
	flying  sync.RWMutex
	stopped atomic.Bool
	workers sync.WaitGroup
}

// StartLoad makes short connections to each of some frontends in turn.
func StartLoad(from *lab.Host, to []svc.Frontend, perSecond, atOnce int) *Load {
	return Repeat(perSecond, atOnce, func(n int) error {
		if _, err := from.Ask(to[n%len(to)], Patience()); err != nil {
			return fmt.Errorf("%s to %s: %w", from.Name, to[n%len(to)], err)
		}
		return nil
	})
}

// Repeat makes any kind of request, and gives each its number.
func Repeat(perSecond, atOnce int, request func(n int) error) *Load {
	l := new(Load)
	l.workers.Go(func() {
		// On a machine that cannot keep up, the rate falls instead of the requests piling up.
		room := make(chan struct{}, atOnce)
		for start, n := time.Now(), 0; !l.stopped.Load(); n++ {
			room <- struct{}{}
			time.Sleep(time.Until(start.Add(time.Duration(n) * time.Second / time.Duration(perSecond))))
			l.flying.RLock()
			l.workers.Go(func() {
				defer func() { <-room }()
				defer l.flying.RUnlock()
				began := time.Now()
				if err := request(n); err != nil {
					l.Failed.Add(1)
					l.firstError.CompareAndSwap(nil, new(fmt.Errorf("at %s: %w", began.Format(time.StampMilli), err)))
				}
				for took, most := int64(time.Since(began)), l.slowest.Load(); took > most && !l.slowest.CompareAndSwap(most, took); {
					most = l.slowest.Load()
				}
				l.Done.Add(1)
			})
		}
	})
	return l
}

// Slowest returns the longest time that a request has taken.
func (l *Load) Slowest() time.Duration { return time.Duration(l.slowest.Load()) }

// Await returns once a number of further requests are done, and those begun before have ended.
func (l *Load) Await(t testing.TB, count int) {
	t.Helper()
	goal := l.Done.Load() + int64(count)
	l.flying.Lock()
	l.flying.Unlock() //nolint:staticcheck // Getting the lock is the wait.
	Eventually(t, func() error {
		if done := l.Done.Load(); done < goal {
			return fmt.Errorf("%d requests are done, want %d", done, goal)
		}
		return nil
	})
}

// Stop fails the test if more than a number of requests have failed.
func (l *Load) Stop(t testing.TB, mayFail int64) {
	t.Helper()
	l.stopped.Store(true)
	if l.workers.Wait(); l.Failed.Load() > mayFail {
		t.Errorf("%d of %d requests failed, the first %v", l.Failed.Load(), l.Done.Load(), *l.firstError.Load())
	}
}
