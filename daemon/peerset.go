package daemon

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"twill/internal/ipmath"
	"twill/internal/linux/kernel"
	"twill/internal/node/peerdata"
	"twill/subnet"
)

// absenceGrace is how long a node stays routed to after a store has lost it without deleting it. A store that
// was wiped or restored is given each lease again within seconds.
const absenceGrace = 15 * time.Second

// A peerSet is the leases of the network, as the peer loop knows them. That loop alone changes it.
type peerSet struct {
	network subnet.Config
	self    subnet.Lease
	// skipped holds why each lease that is not routed to was left out.
	skipped map[netip.Prefix]error
	// absent holds since when the store has lacked a lease that is still routed to.
	absent map[netip.Prefix]time.Time

	// mu lets others read the rest.
	mu     sync.Mutex
	leases map[netip.Prefix]subnet.Lease
	// byAddr has each block under its subnet's first address, and under its public one.
	byAddr map[netip.Addr]subnet.Block
}

func newPeerSet(network subnet.Config, self subnet.Lease) *peerSet {
	return &peerSet{
		network: network, self: self, skipped: map[netip.Prefix]error{}, absent: map[netip.Prefix]time.Time{},
		leases: map[netip.Prefix]subnet.Lease{}, byAddr: map[netip.Addr]subnet.Block{},
	}
}

// apply takes in news, and returns the blocks that leave and enter the backend's care.
func (p *peerSet) apply(u subnet.Update) (gone, come []subnet.Block) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if u.Full {
		u.Deleted = p.unlisted(u.Put)
		clear(p.skipped)
	}
	forget := func(key netip.Prefix) {
		for _, b := range p.leases[key].Blocks {
			gone = append(gone, b)
			if delete(p.byAddr, b.Subnet.Addr()); p.byAddr[b.PublicIP].Subnet == b.Subnet {
				delete(p.byAddr, b.PublicIP)
			}
		}
		delete(p.leases, key)
		delete(p.skipped, key)
		delete(p.absent, key)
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
		for absent := range p.absent {
			if clash(p.leases[absent], l) {
				forget(absent)
			}
		}
		for _, b := range l.Blocks {
			p.byAddr[b.Subnet.Addr()], p.byAddr[b.PublicIP] = b, b
		}
		p.leases[key], come = l, append(come, l.Blocks...)
	}
	return gone, come
}

// unlisted returns the leases that a whole listing ends. One of twill's own nodes in etcd is given time.
func (p *peerSet) unlisted(listed []subnet.Lease) (keys []netip.Prefix) {
	present := make(map[netip.Prefix]bool, len(listed))
	for _, l := range listed {
		present[l.Key()] = true
	}
	for key, l := range p.leases {
		if _, known := p.absent[key]; present[key] || l.ID == "" {
			keys = append(keys, key)
		} else if !known {
			p.absent[key] = time.Now()
		}
	}
	return keys
}

// overdue returns the news that absent leases have ended.
func (p *peerSet) overdue() (u subnet.Update) {
	for key, since := range p.absent {
		if time.Since(since) > absenceGrace {
			u.Deleted = append(u.Deleted, key)
		}
	}
	return u
}

// clash reports whether two leases cannot both be routed to.
func clash(a, b subnet.Lease) bool {
	return a.ID == b.ID || slices.ContainsFunc(a.Blocks, func(one subnet.Block) bool {
		other, _ := b.Block(subnet.FamilyOf(one.PublicIP))
		return one.PublicIP == other.PublicIP || one.Subnet.Overlaps(other.Subnet)
	})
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

// contradicts reports whether an event of a route or an entry may have taken the kernel away from the leases.
func (p *peerSet) contradicts(e kernel.Event) bool {
	p.mu.Lock()
	b, isPeer := p.byAddr[e.Dst.Addr()]
	p.mu.Unlock()
	if e.Subject == kernel.Entry {
		right := isPeer && peerdata.HasMAC(b.BackendData, e.MAC)
		return e.Deleted == right && (isPeer || e.MAC != nil)
	}
	inNetwork := ipmath.Within(p.network.Networks(), e.Dst.Addr())
	switch {
	case !e.Ours:
		// The kernel's route to the node's own subnet is needed too.
		return e.Replaced && (inNetwork || !e.Dst.IsValid() || slices.Contains(p.network.ServiceNetworks(), e.Dst)) || e.Deleted && slices.Contains(p.self.Subnets(), e.Dst)
	case e.Deleted:
		return isPeer || !inNetwork || slices.Contains(p.network.Networks(), e.Dst)
	}
	return false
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
