// Package retry paces work that must outlast faults.
package retry

import (
	"context"
	"math/rand/v2"
	"time"
)

const (
	firstDelay = 50 * time.Millisecond
	// longestDelay bounds how long a node stays broken after the cause is gone.
	longestDelay = 2 * time.Second
)

// A Backoff gives the pauses between attempts. The zero value starts with the shortest.
type Backoff struct{ delay time.Duration }

// Next returns the pause after an attempt that took some time. It grows while attempts end quickly, and is
// jittered so that a cluster's nodes do not return to the store as one.
func (b *Backoff) Next(took time.Duration) time.Duration {
	if took > longestDelay {
		b.delay = 0
	}
	b.delay = min(max(2*b.delay, firstDelay), longestDelay)
	return b.delay/2 + rand.N(b.delay/2)
}

// Forever calls attempt until the context ends.
func Forever(ctx context.Context, attempt func()) {
	var backoff Backoff
	for ctx.Err() == nil {
		start := time.Now()
		attempt()
		select {
		case <-ctx.Done():
		case <-time.After(backoff.Next(time.Since(start))):
		}
	}
}
