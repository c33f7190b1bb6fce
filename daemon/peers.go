package daemon

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"twill/backend"
	"twill/internal/reconcile/repair"
	"twill/internal/reconcile/unwind"
	"twill/subnet"
)

const (
	// resyncInterval bounds the life of drift that no kernel event announces. In a large cluster the pause
	// is resyncRest times as long as a comparison.
	resyncInterval = 10 * time.Second
	resyncRest     = 1000
	// saveRest does the same for the saving of the peers, and for another try after a failure.
	saveRest = 50
)

// watchLeases sends news of the leases. The first is whole: the store's or, if that is out of
// reach, the saved ones.
func (s *session) watchLeases(ctx context.Context, updates chan<- subnet.Update) {
	send := func(u subnet.Update) {
		select {
		case updates <- u:
		case <-ctx.Done():
		}
	}
	var first sync.Once
	useSaved := func() { first.Do(func() { send(subnet.Update{Full: true, Put: s.state.get().Peers}) }) }
	if s.health.failing(partStore) {
		useSaved()
	}
	defer time.AfterFunc(storePatience, useSaved).Stop()
	s.source.watchLeases(ctx, func(u subnet.Update) {
		first.Do(func() {})
		send(u)
	}, func(err error) {
		if s.health.set(partLeases, err); err != nil {
			useSaved()
		}
	})
}

// A peerLoop keeps the node's own devices, and the routes to its peers.
type peerLoop struct {
	*session
	loaded, unsaved bool
	// stale says that the kernel must be compared, and drift that this is for what someone else may have done.
	stale, drift bool
	failure      error
	// heard is when the oldest news came that the kernel lacks.
	heard                       time.Time
	nextSync, nextTry, nextSave time.Time
}

func (s *session) keepPeers(ctx context.Context) {
	var wg sync.WaitGroup
	defer unwind.Wait(&wg)
	updates := make(chan subnet.Update)
	wg.Go(func() { s.watchLeases(ctx, updates) })
	l := &peerLoop{session: s}
	defer l.save()
	ticker := time.NewTicker(pollInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-s.drifted:
			l.drift = true
		case now := <-ticker.C:
			if now.After(l.nextSave) {
				l.save()
			}
			if u := s.peers.overdue(); len(u.Deleted) > 0 {
				l.take(u)
			}
			l.drift = l.drift || now.After(l.nextSync)
		case u := <-updates:
			l.take(u)
		}
		if l.loaded {
			l.pass()
		}
	}
}

func (l *peerLoop) save() {
	if start := time.Now(); l.unsaved {
		l.state.update(l.health, func(saved *savedState) { saved.Peers = l.peers.sorted() })
		l.unsaved, l.nextSave = false, time.Now().Add(saveRest*time.Since(start))
	}
}

// take applies news at a cost in proportion to its size, once the kernel is known to hold all before it.
func (l *peerLoop) take(u subnet.Update) {
	gone, come := l.peers.apply(u)
	l.unsaved, l.heard = true, cmp.Or(l.heard, time.Now())
	if l.stale = l.stale || !l.loaded; !l.nextSync.IsZero() && l.deviceWorks() {
		l.stale = l.metrics.Peers.Time(false, func() error { return l.transport.Update(gone, come) }) != nil || l.stale
	}
	l.loaded = true
}

// deviceWorks reports whether the last comparison failed for single peers at most.
func (l *peerLoop) deviceWorks() bool {
	return l.failure == nil || errors.Is(l.failure, backend.ErrSomePeers)
}

func (l *peerLoop) pass() {
	held := !l.nextSync.IsZero() && l.repairs.Holds(repair.Device, repair.Address, repair.Route, repair.Neighbour)
	if start := time.Now(); (l.stale && start.After(l.nextTry) || l.drift) && !held {
		l.repairing = !l.nextSync.IsZero() && l.drift
		l.failure = l.metrics.Peers.Time(true, l.syncNode)
		l.stale, l.drift, l.nextSync = l.failure != nil, false, time.Now().Add(max(resyncInterval, resyncRest*time.Since(start)))
		if l.nextTry = start; l.stale {
			l.nextTry = time.Now().Add(saveRest * time.Since(start))
		}
	}
	if l.peerCount.Store(int64(len(l.peers.leases))); !l.stale {
		l.metrics.Peers.Programmed(l.heard)
		l.heard = time.Time{}
	}
	if l.deviceWorks() {
		l.health.set(partPeers, errors.Join(l.failure, l.peers.problems()))
		l.health.set(partBackend, nil)
	} else {
		l.health.set(partBackend, l.failure)
	}
}

// witness hears what a comparison writes. That is a repair, unless it is the first or follows a failure.
func (s *session) witness(kind repair.Kind, name string) bool {
	if s.repairing {
		s.repairs.Repaired(kind, name)
	} else {
		s.config.Log.Info("set", "kind", kind, "object", name)
	}
	return true
}

func (s *session) syncNode() error {
	defer s.portsChanged.Raise()
	defer s.router.Moved()
	if !s.repairing {
		if err := enableForwarding(s.underlay); err != nil {
			return err
		}
	}
	if err := errors.Join(s.keepBridge(), s.keepOffload(false)); err != nil {
		return err
	}
	err := s.transport.Sync(s.lease, s.peers.blocks())
	return cmp.Or(s.keepOffload(true), err)
}
