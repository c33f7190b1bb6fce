// Package retry paces loops that must outlast faults.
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

// Forever calls attempt until the context ends. The pause between calls grows while they end
// quickly, and is jittered so that a cluster's nodes do not return to the store as one.
func Forever(ctx context.Context, attempt func()) {
	delay := firstDelay
	for ctx.Err() == nil {
		start := time.Now()
		attempt()
		if time.Since(start) > longestDelay {
			delay = firstDelay
		}
		select {
		case <-ctx.Done():
		case <-time.After(delay/2 + rand.N(delay/2)):
		}
		delay = min(2*delay, longestDelay)
	}
}
