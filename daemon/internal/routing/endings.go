package routing

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/internal/linux/kernel"
	"twill/internal/reconcile/wake"
	"twill/svc"
)

// sweepRest is how many times longer than a sweep the pause after it is. A sweep reads the whole
// conntrack table, so a stream of changes must not keep one running.
const sweepRest = 3

// endings removes the conntrack entries that hold clients to endpoints that no longer serve: at
// once for UDP, whose flows would otherwise stay for as long as they are busy, and for the other
// protocols when their time to drain is over. It works beside the loop that programs the kernel.
type endings struct {
	families []netlink.InetFamily
	drain    time.Duration
	log      *slog.Logger
	wake     wake.Signal

	// mu is held while the kernel is programmed, so that a flow is never judged by older routes
	// than those that made it.
	mu       sync.Mutex
	repliers map[svc.Frontend][]netip.AddrPort
	// retired holds the frontends that have gone and may still have flows, with a count of the
	// sweeps that had begun by then.
	retired   map[svc.Frontend]int
	sweeps    int
	deadlines map[pairing]time.Time
	// due says that a flow may be stale now.
	due bool
}

// A pairing is the flows from one frontend to one endpoint.
type pairing struct {
	frontend svc.Frontend
	endpoint netip.AddrPort
}

func newEndings(networks []netip.Prefix, drain time.Duration, log *slog.Logger) *endings {
	e := &endings{drain: drain, log: log, wake: wake.New(), retired: map[svc.Frontend]int{}, deadlines: map[pairing]time.Time{}}
	for _, network := range networks {
		family := netlink.InetFamily(unix.AF_INET6)
		if network.Addr().Is4() {
			family = unix.AF_INET
		}
		e.families = append(e.families, family)
	}
	return e
}

// replace has sync program all routes, and then looks at every flow. sync returns the frontends
// that it found in the kernel and removed.
func (e *endings) replace(routes []*svc.Route, engine svc.Engine, sync func() ([]svc.Frontend, error)) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	retired, err := sync()
	for _, f := range slices.AppendSeq(retired, maps.Keys(e.repliers)) {
		e.retired[f] = e.sweeps
	}
	if err != nil {
		return err
	}
	e.repliers = make(map[svc.Frontend][]netip.AddrPort, len(routes))
	for _, r := range routes {
		e.repliers[r.Frontend] = engine.Repliers(r)
		delete(e.retired, r.Frontend)
	}
	e.sweepSoonLocked()
	return nil
}

// follow has update replace some routes, and notes which flows that ends.
func (e *endings) follow(gone, come []*svc.Route, engine svc.Engine, update func() error) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := update(); err != nil {
		return err
	}
	before := make(map[svc.Frontend][]netip.AddrPort, len(gone))
	for _, r := range gone {
		before[r.Frontend] = e.repliers[r.Frontend]
		delete(e.repliers, r.Frontend)
	}
	for _, r := range come {
		e.repliers[r.Frontend] = engine.Repliers(r)
		for _, endpoint := range e.repliers[r.Frontend] {
			delete(e.deadlines, pairing{r.Frontend, endpoint})
		}
		// A flow that began before the frontend existed was never translated.
		if len(before[r.Frontend]) == 0 && r.Frontend.Protocol == svc.UDP {
			e.sweepSoonLocked()
		}
	}
	for f, endpoints := range before {
		now, stays := e.repliers[f]
		for _, endpoint := range endpoints {
			switch {
			case contains(now, endpoint):
			case f.Protocol != svc.UDP:
				e.deadlines[pairing{f, endpoint}] = time.Now().Add(e.drain)
			default:
				if e.sweepSoonLocked(); !stays {
					e.retired[f] = e.sweeps
				}
			}
		}
	}
	return nil
}

// contains serves an engine's repliers, which are not always a route's own endpoints.
func contains(sorted []netip.AddrPort, endpoint netip.AddrPort) bool {
	return (&svc.Route{Serving: sorted}).Serves(endpoint)
}

func (e *endings) sweepSoonLocked() {
	e.due = true
	e.wake.Raise()
}

func (e *endings) run(ctx context.Context) {
	ticker := time.NewTicker(time.Second)
	defer ticker.Stop()
	for failing := false; ; {
		select {
		case <-ctx.Done():
			return
		case <-e.wake:
		case <-ticker.C:
		}
		start := time.Now()
		err := e.sweep(start)
		if err != nil && !failing {
			e.log.Warn("stale flows could not be removed", "error", err)
		}
		failing = err != nil
		select {
		case <-ctx.Done():
		case <-time.After(sweepRest * time.Since(start)):
		}
	}
}

func (e *endings) sweep(now time.Time) error {
	number, due := e.begin(now)
	if !due {
		return nil
	}
	var err error
	for _, family := range e.families {
		_, failure := kernel.Dump(func() (uint, error) {
			return netlink.ConntrackDeleteFilters(netlink.ConntrackTable, family, staleAt{e, now})
		})
		err = errors.Join(err, failure)
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if err != nil {
		e.due = true
		return fmt.Errorf("sweep conntrack: %w; the kernel needs nf_conntrack_netlink", err)
	}
	maps.DeleteFunc(e.retired, func(_ svc.Frontend, sweeps int) bool { return sweeps < number })
	maps.DeleteFunc(e.deadlines, func(_ pairing, deadline time.Time) bool { return deadline.Before(now) })
	return nil
}

// begin numbers a sweep, if one is due.
func (e *endings) begin(now time.Time) (number int, due bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	// A little lateness lets one sweep serve many deadlines.
	overdue := now.Add(-e.drain / 32)
	for _, deadline := range e.deadlines {
		e.due = e.due || deadline.Before(overdue)
	}
	if due, e.due = e.due, false; due {
		e.sweeps++
	}
	return e.sweeps, due
}

// staleAt selects the flows that are stale at one time.
type staleAt struct {
	*endings
	now time.Time
}

func (s staleAt) MatchConntrackFlow(flow *netlink.ConntrackFlow) bool {
	protocol, ok := svc.ProtocolOf(flow.Forward.Protocol)
	p := pairing{
		svc.Frontend{Addr: netip.AddrPortFrom(kernel.Addr(flow.Forward.DstIP), flow.Forward.DstPort), Protocol: protocol},
		netip.AddrPortFrom(kernel.Addr(flow.Reverse.SrcIP), flow.Reverse.SrcPort),
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	repliers, live := s.repliers[p.frontend]
	_, retired := s.retired[p.frontend]
	deadline, draining := s.deadlines[p]
	switch translated := p.endpoint != p.frontend.Addr; {
	case !ok || !live && !retired && !draining || contains(repliers, p.endpoint):
		return false
	case protocol == svc.UDP:
		return live || translated
	case !draining && translated:
		// The endpoint left while no daemon ran.
		s.deadlines[p] = s.now.Add(s.drain)
	}
	return draining && deadline.Before(s.now)
}
