package source

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"time"

	"twill/internal/node/state"
	"twill/internal/reconcile/health"
	"twill/internal/reconcile/loop"
	"twill/internal/reconcile/publish"
	"twill/subnet"
)

// absenceGrace is how long a node stays routed to after a store has lost it without deleting it. A store that
// was wiped or restored is given each lease again within seconds.
const absenceGrace = 15 * time.Second

// A LeaseWatcher is the part of a Store that has the leases.
type LeaseWatcher interface {
	WatchLeases(ctx context.Context, apply func(subnet.Update), report func(error))
}

// Leases publishes the leases of all nodes: the store's or, until that answers, the saved ones.
type Leases struct {
	store  LeaseWatcher
	folder *state.Folder
	part   *health.Part
	expiry *loop.Loop
	leases publish.MapVar[netip.Prefix, subnet.Lease]

	// mu orders the changes to leases, and guards absent.
	mu sync.Mutex
	// absent holds the end of the grace of each lease that the store lacks.
	absent map[netip.Prefix]time.Time
}

// NewLeases returns one that has no leases until it is run.
func NewLeases(env *loop.Env, store LeaseWatcher, folder *state.Folder) *Leases {
	l := &Leases{store: store, folder: folder, part: env.Health.Warning("leases"), absent: map[netip.Prefix]time.Time{}}
	l.expiry = env.New(loop.Options{Name: "leases", Sync: l.expire})
	return l
}

// All holds the leases by their keys.
func (l *Leases) All() *publish.Map[netip.Prefix, subnet.Lease] { return &l.leases.Map }

// Run works until the context ends.
func (l *Leases) Run(ctx context.Context) error { return loop.RunAll(ctx, l.watch, l.expiry.Run) }

func (l *Leases) watch(ctx context.Context) error {
	defer time.AfterFunc(Patience, l.useSaved).Stop()
	l.store.WatchLeases(ctx, l.take, func(err error) {
		l.part.Set(err)
		if err != nil {
			l.useSaved()
		}
	})
	return nil
}

func (l *Leases) useSaved() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.leases.Extent() == publish.Unknown {
		l.leases.Replace(byKey(l.folder.Saved().Peers), publish.Partial)
	}
}

func byKey(leases []subnet.Lease) map[netip.Prefix]subnet.Lease {
	keyed := make(map[netip.Prefix]subnet.Lease, len(leases))
	for _, lease := range leases {
		keyed[lease.Key()] = lease
	}
	return keyed
}

func (l *Leases) take(u subnet.Update) {
	l.mu.Lock()
	defer l.mu.Unlock()
	put := byKey(u.Put)
	if u.Full {
		u.Deleted = l.unlisted(put)
	}
	change := publish.Change[netip.Prefix, subnet.Lease]{Put: put, Deleted: u.Deleted, Extent: publish.Complete}
	for key := range l.absent {
		old, _ := l.leases.Get(key)
		replaced := slices.ContainsFunc(u.Put, func(lease subnet.Lease) bool { return clash(old, lease) })
		if replaced || slices.Contains(u.Deleted, key) {
			delete(l.absent, key)
			change.Deleted = append(change.Deleted, key)
		}
	}
	l.leases.Apply(change)
}

// unlisted returns the leases that a whole listing ends. One of twill's own nodes in etcd is given time.
func (l *Leases) unlisted(listed map[netip.Prefix]subnet.Lease) (ended []netip.Prefix) {
	for key, lease := range l.leases.All() {
		_, present := listed[key]
		_, waiting := l.absent[key]
		switch {
		case present:
			delete(l.absent, key)
		case lease.ID == "":
			ended = append(ended, key)
		case !waiting:
			l.absent[key] = time.Now().Add(absenceGrace)
			l.expiry.WakeIn(absenceGrace)
		}
	}
	return ended
}

// clash reports whether two leases cannot both be routed to.
func clash(a, b subnet.Lease) bool {
	return a.ID == b.ID || slices.ContainsFunc(a.Blocks, func(one subnet.Block) bool {
		other, _ := b.Block(subnet.FamilyOf(one.PublicIP))
		return one.PublicIP == other.PublicIP || one.Subnet.Overlaps(other.Subnet)
	})
}

func (l *Leases) expire(context.Context) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	change := publish.Change[netip.Prefix, subnet.Lease]{Extent: l.leases.Extent()}
	for key, end := range l.absent {
		if left := time.Until(end); left > 0 {
			l.expiry.WakeIn(left)
			continue
		}
		delete(l.absent, key)
		change.Deleted = append(change.Deleted, key)
	}
	l.leases.Apply(change)
	return nil
}
