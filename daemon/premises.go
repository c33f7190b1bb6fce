package daemon

import (
	"context"
	"fmt"
	"maps"
	"reflect"
	"sync"
	"time"

	"twill/daemon/internal/routing"
	"twill/internal/linux/kernel"
	"twill/internal/reconcile/retry"
	"twill/internal/reconcile/unwind"
	"twill/internal/reconcile/wake"
)

// settleTime lets a burst of kernel events, such as an address being replaced, end before it is judged.
const settleTime = 20 * time.Millisecond

// watchPremises ends the session when the network config, the underlay, the zone or the programs
// that run beside twill change, and passes other kernel events on to the loops.
func (s *session) watchPremises(ctx context.Context) {
	var wg sync.WaitGroup
	defer unwind.Wait(&wg)
	events := wake.New()
	wg.Go(func() {
		retry.Forever(ctx, func() {
			s.health.set(partEvents, kernel.Watch(ctx, func(e kernel.Event) { s.dispatch(e, events) }))
		})
	})
	looks := time.NewTicker(resyncInterval)
	defer looks.Stop()
	if s.rivals.kubeProxy && s.config.Routing.Engine != routing.Off {
		looks.Reset(rivalInterval)
	}
	var again <-chan time.Time
	for {
		select {
		case <-ctx.Done():
			return
		case <-s.networkChanged:
			if !reflect.DeepEqual(*s.Daemon.network.Load(), s.network) {
				s.end(fmt.Errorf("%w: the network config changed", errRestart))
			}
			continue
		case <-looks.C:
			if s.repairs.PausedFor() == 0 && (findRivals() != s.rivals || s.findZone() != s.zone) {
				s.end(fmt.Errorf("%w: the zone changed, or flanneld or kube-proxy started or stopped", errRestart))
			}
			continue
		case <-events:
			time.Sleep(settleTime)
			events.Lower()
		case <-again:
		}
		if again = time.After(pollInterval); s.repairs.PausedFor() > 0 {
			continue
		}
		// While the uplink is away, all stays as it is.
		underlay, err := s.findUnderlay(ctx, s.network)
		if s.health.set(partUplink, err); err == nil && !maps.Equal(underlay, s.underlay) {
			s.end(fmt.Errorf("%w: the uplink changed", errRestart))
			return
		} else if err == nil {
			again = nil
		}
		s.drifted.Raise()
	}
}

// dispatch wakes the loops that an event concerns. The node's own writes to routes and entries wake none,
// so that a change to one peer costs no comparison of all.
func (s *session) dispatch(e kernel.Event, node wake.Signal) {
	switch e.Subject {
	case kernel.Anything, kernel.PodLink:
		s.feed.podsChanged()
		if s.portsChanged.Raise(); e.Subject == kernel.Anything {
			node.Raise()
		}
	case kernel.Node:
		node.Raise()
	case kernel.OneRoute, kernel.Entry:
		if peers := s.peersKnown.Load(); peers != nil && peers.contradicts(e) {
			node.Raise()
		}
	}
}
