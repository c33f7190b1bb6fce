package server

import (
	"maps"
	"net/netip"
	"sync"

	"golang.org/x/time/rate"
)

const (
	joinsPerSecond = 2
	joinBurst      = 10
	// mostSources bounds the limiter's memory. Further addresses share one allowance.
	mostSources = 4096
)

// A limiter bounds the rate of each source by itself, so that one cannot keep the others out.
type limiter struct {
	mu      sync.Mutex
	sources map[netip.Addr]*rate.Limiter
}

func newLimiter() *limiter { return &limiter{sources: map[netip.Addr]*rate.Limiter{}} }

func (l *limiter) allow(source netip.Addr) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.sources[source] == nil && len(l.sources) >= mostSources {
		maps.DeleteFunc(l.sources, func(_ netip.Addr, r *rate.Limiter) bool { return r.Tokens() >= joinBurst })
		if len(l.sources) >= mostSources {
			source = netip.Addr{}
		}
	}
	if l.sources[source] == nil {
		l.sources[source] = rate.NewLimiter(joinsPerSecond, joinBurst)
	}
	return l.sources[source].Allow()
}
