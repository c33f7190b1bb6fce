package peers

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"

	"twill/internal/ipmath"
	"twill/internal/linux/kernel"
	"twill/internal/node/peerdata"
	"twill/subnet"
)

// A Directory is the other nodes that this one routes to. The peer loop alone changes it, and any goroutine may read it.
type Directory struct {
	mu      sync.Mutex
	network subnet.Config
	self    subnet.Lease
	leases  map[netip.Prefix]subnet.Lease
	// byAddr has each block under its subnet's first address, and under its public one.
	byAddr map[netip.Addr]subnet.Block
	// skipped holds why each lease that is not routed to was left out.
	skipped map[netip.Prefix]error
}

// reset judges all leases afresh.
func (d *Directory) reset(network subnet.Config, self subnet.Lease, all map[netip.Prefix]subnet.Lease) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.network, d.self = network, self
	d.leases = map[netip.Prefix]subnet.Lease{}
	d.byAddr = map[netip.Addr]subnet.Block{}
	d.skipped = map[netip.Prefix]error{}
	for key, l := range all {
		d.addLocked(key, l)
	}
}

// apply takes in news, and returns the blocks that leave and enter the backend's care.
func (d *Directory) apply(put map[netip.Prefix]subnet.Lease, deleted []netip.Prefix) (gone, come []subnet.Block) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, key := range slices.AppendSeq(deleted, maps.Keys(put)) {
		gone = append(gone, d.removeLocked(key)...)
	}
	for key, l := range put {
		come = append(come, d.addLocked(key, l)...)
	}
	return gone, come
}

func (d *Directory) removeLocked(key netip.Prefix) []subnet.Block {
	blocks := d.leases[key].Blocks
	for _, b := range blocks {
		delete(d.byAddr, b.Subnet.Addr())
		if d.byAddr[b.PublicIP].Subnet == b.Subnet {
			delete(d.byAddr, b.PublicIP)
		}
	}
	delete(d.leases, key)
	delete(d.skipped, key)
	return blocks
}

func (d *Directory) addLocked(key netip.Prefix, l subnet.Lease) []subnet.Block {
	if l.ID == d.self.ID || key == d.self.Key() {
		return nil
	}
	// A node that has yet to follow a change of families is still reached in those that it has.
	l.Blocks = slices.DeleteFunc(slices.Clone(l.Blocks), func(b subnet.Block) bool {
		_, enabled := d.network.Range(subnet.FamilyOf(b.Subnet.Addr()))
		return !enabled
	})
	if err := d.checkLocked(l); err != nil {
		d.skipped[key] = fmt.Errorf("the lease of %s is not routed to: %w", key, err)
		return nil
	}
	for _, b := range l.Blocks {
		d.byAddr[b.Subnet.Addr()], d.byAddr[b.PublicIP] = b, b
	}
	d.leases[key] = l
	return l.Blocks
}

func (d *Directory) checkLocked(l subnet.Lease) error {
	if l.Backend != d.network.Backend.Type {
		return fmt.Errorf("its node runs the %q backend, not %s", l.Backend, d.network.Backend.Type)
	}
	for _, b := range l.Blocks {
		family := subnet.FamilyOf(b.Subnet.Addr())
		r, _ := d.network.Range(family)
		switch own, _ := d.self.Block(family); {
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

// contradicts reports whether an event may have taken the kernel away from the leases. The node's own writes to
// routes and entries do not, so a change to one peer costs no comparison of all.
func (d *Directory) contradicts(e kernel.Event) bool {
	if e.Subject != kernel.OneRoute && e.Subject != kernel.Entry {
		return e.Subject == kernel.Node
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	b, isPeer := d.byAddr[e.Dst.Addr()]
	switch {
	case e.Subject == kernel.Entry:
		right := isPeer && peerdata.HasMAC(b.BackendData, e.MAC)
		return e.Deleted == right && (isPeer || e.MAC != nil)
	case e.Ours:
		return e.Deleted && (isPeer || slices.Contains(d.network.Networks(), e.Dst))
	default:
		return e.Replaced && ipmath.Within(d.network.Networks(), e.Dst.Addr())
	}
}

// Sorted returns the leases, lowest first.
func (d *Directory) Sorted() []subnet.Lease {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.SortedFunc(maps.Values(d.leases), func(a, b subnet.Lease) int { return a.Key().Compare(b.Key()) })
}

// PublicIP returns that of the node whose subnet holds an address, or the zero Addr.
func (d *Directory) PublicIP(addr netip.Addr) netip.Addr {
	d.mu.Lock()
	defer d.mu.Unlock()
	for bits := range addr.BitLen() + 1 {
		if b := d.byAddr[netip.PrefixFrom(addr, bits).Masked().Addr()]; b.Subnet.Contains(addr) {
			return b.PublicIP
		}
	}
	return netip.Addr{}
}

func (d *Directory) len() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return len(d.leases)
}

func (d *Directory) blocks() (all []subnet.Block) {
	for _, l := range d.Sorted() {
		all = append(all, l.Blocks...)
	}
	return all
}

func (d *Directory) problems() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	var errs []error
	for _, key := range slices.SortedFunc(maps.Keys(d.skipped), netip.Prefix.Compare) {
		errs = append(errs, d.skipped[key])
	}
	return errors.Join(errs...)
}
