package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"twill/backend"
	"twill/internal/bridge"
	"twill/internal/repair"
	"twill/subnet"
)

const (
	// resyncInterval bounds the life of drift that no kernel event announces.
	resyncInterval = 10 * time.Second
	// peerRetry paces both the retries of a failed sync and the saving of the peers.
	peerRetry = time.Second
)

// A peerSet is the leases of the network, as the peer loop knows them. That loop alone changes it.
type peerSet struct {
	network subnet.Config
	self    subnet.Lease
	// mu lets others read the leases.
	mu     sync.Mutex
	leases map[netip.Prefix]subnet.Lease
	// skipped holds why each lease that is not routed to was left out.
	skipped map[netip.Prefix]error
}

func newPeerSet(network subnet.Config, self subnet.Lease) *peerSet {
	return &peerSet{network: network, self: self, leases: map[netip.Prefix]subnet.Lease{}, skipped: map[netip.Prefix]error{}}
}

// apply takes in news, and returns the blocks that leave and enter the backend's care.
func (p *peerSet) apply(u subnet.Update) (gone, come []subnet.Block) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if u.Full {
		u.Deleted = slices.Collect(maps.Keys(p.leases))
		clear(p.skipped)
	}
	forget := func(key netip.Prefix) {
		gone = append(gone, p.leases[key].Blocks...)
		delete(p.leases, key)
		delete(p.skipped, key)
	}
	for _, key := range u.Deleted {
		forget(key)
	}
	for _, l := range u.Put {
		key := l.Key()
		forget(key)
		if l.ID == p.self.ID || key == p.self.Key() {
			continue
		}
		// A node that has yet to follow a change of families is still reached in those that it has.
		l.Blocks = slices.DeleteFunc(slices.Clone(l.Blocks), func(b subnet.Block) bool {
			_, enabled := p.network.Range(subnet.FamilyOf(b.Subnet.Addr()))
			return !enabled
		})
		if err := p.check(l); err != nil {
			p.skipped[key] = fmt.Errorf("the lease of %s is not routed to: %w", key, err)
			continue
		}
		p.leases[key], come = l, append(come, l.Blocks...)
	}
	return gone, come
}

func (p *peerSet) check(l subnet.Lease) error {
	if l.Backend != p.network.Backend.Type {
		return fmt.Errorf("its node runs the %q backend, not %s", l.Backend, p.network.Backend.Type)
	}
	for _, b := range l.Blocks {
		family := subnet.FamilyOf(b.Subnet.Addr())
		r, _ := p.network.Range(family)
		switch own, _ := p.self.Block(family); {
		case !r.Covers(b.Subnet):
			return fmt.Errorf("%s is not a subnet of the network %s", b.Subnet, r.Network)
		case b.Subnet.Overlaps(own.Subnet):
			return fmt.Errorf("%s overlaps this node's subnet", b.Subnet)
		case b.PublicIP == own.PublicIP:
			return fmt.Errorf("it was left by an earlier node at this node's address, %s", b.PublicIP)
		}
	}
	return nil
}

func (p *peerSet) sorted() []subnet.Lease {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.SortedFunc(maps.Values(p.leases), func(a, b subnet.Lease) int { return a.Key().Compare(b.Key()) })
}

func (p *peerSet) blocks() (all []subnet.Block) {
	for _, l := range p.sorted() {
		all = append(all, l.Blocks...)
	}
	return all
}

func (p *peerSet) problems() error {
	var errs []error
	for _, key := range slices.SortedFunc(maps.Keys(p.skipped), netip.Prefix.Compare) {
		errs = append(errs, p.skipped[key])
	}
	return errors.Join(errs...)
}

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

// keepPeers keeps the node's own devices and settings, and the routes to its peers.
func (s *session) keepPeers(ctx context.Context) {
	var wg sync.WaitGroup
	defer wg.Wait()
	updates := make(chan subnet.Update)
	wg.Go(func() { s.watchLeases(ctx, updates) })

	peers, measure := s.peers, s.metrics.Peers
	var (
		loaded, unsaved bool
		heard           time.Time
	)
	save := func() {
		if unsaved {
			s.state.update(s.health, func(saved *savedState) { saved.Peers = peers.sorted() })
		}
		unsaved = false
	}
	defer save()
	ticker := time.NewTicker(peerRetry)
	defer ticker.Stop()
	for failure := error(nil); ; {
		resync := failure != nil
		s.repairing = false
		select {
		case <-ctx.Done():
			return
		case <-s.drifted:
			resync, s.repairing = true, !resync
		case <-ticker.C:
			save()
		case u := <-updates:
			gone, come := peers.apply(u)
			loaded, unsaved, heard = true, true, cmp.Or(heard, time.Now())
			if resync = resync || u.Full; !resync {
				resync = measure.Time(false, func() error { return s.transport.Update(gone, come) }) != nil
			}
		}
		if !loaded {
			continue
		}
		if resync {
			failure = measure.Time(true, func() error { return s.syncNode(peers.blocks()) })
		}
		if failure == nil {
			measure.Programmed(heard)
			heard = time.Time{}
		}
		s.peerCount.Store(int64(len(peers.leases)))
		if failure == nil || errors.Is(failure, backend.ErrSomePeers) {
			s.health.set(partPeers, errors.Join(failure, peers.problems()))
			s.health.set(partBackend, nil)
		} else {
			s.health.set(partBackend, failure)
		}
	}
}

// witness hears what the peer loop writes.
func (s *session) witness(kind repair.Kind, name string) {
	if s.repairing {
		s.repaired(kind, name)
	}
}

func (s *session) syncNode(peers []subnet.Block) error {
	defer s.router.Moved()
	if err := enableForwarding(s.underlay, s.witness); err != nil {
		return err
	}
	if _, err := bridge.Ensure(s.lease.Subnets(), s.transport.MTU(), s.witness); err != nil {
		return err
	}
	return s.transport.Sync(s.lease, peers)
}
