package udp

import (
	"net/netip"
	"slices"
	"sync"

	"twill/internal/ipmath"
	"twill/subnet"
)

// A peerTable finds the node for a packet in a time that does not depend on the number of nodes.
type peerTable struct {
	// mu is taken once for a batch of packets, not for each.
	mu    sync.RWMutex
	own   []netip.Prefix
	nodes map[netip.Prefix]netip.Addr
	// lengths holds every subnet length seen since the last replace, longest first: as a rule,
	// one for each family.
	lengths []int
	// senders holds the subnets at each public address. A list is replaced, and never changed.
	senders map[netip.Addr][]netip.Prefix
	// drops needs no lock.
	drops drops
}

func (t *peerTable) replace(own []netip.Prefix, peers []subnet.Block) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.own, t.nodes, t.lengths, t.senders = own, map[netip.Prefix]netip.Addr{}, nil, map[netip.Addr][]netip.Prefix{}
	for _, peer := range peers {
		t.addLocked(peer)
	}
}

func (t *peerTable) update(gone, come []subnet.Block) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, peer := range gone {
		t.removeLocked(peer.Subnet)
	}
	for _, peer := range come {
		t.addLocked(peer)
	}
}

func (t *peerTable) addLocked(peer subnet.Block) {
	t.removeLocked(peer.Subnet)
	t.nodes[peer.Subnet] = peer.PublicIP
	t.senders[peer.PublicIP] = append(slices.Clip(t.senders[peer.PublicIP]), peer.Subnet)
	if !slices.Contains(t.lengths, peer.Subnet.Bits()) {
		t.lengths = append(t.lengths, peer.Subnet.Bits())
		slices.SortFunc(t.lengths, func(a, b int) int { return b - a })
	}
}

func (t *peerTable) removeLocked(p netip.Prefix) {
	if addr, ok := t.nodes[p]; ok {
		delete(t.nodes, p)
		t.senders[addr] = slices.DeleteFunc(slices.Clone(t.senders[addr]), func(other netip.Prefix) bool { return other == p })
		if len(t.senders[addr]) == 0 {
			delete(t.senders, addr)
		}
	}
}

// nodeFor returns the public address of the node that a packet is for.
func (t *peerTable) nodeFor(packet []byte) (netip.Addr, bool) {
	dst, ok := destination(packet)
	if !ok {
		return netip.Addr{}, false
	}
	return t.nodeOf(dst)
}

func (t *peerTable) nodeOf(dst netip.Addr) (netip.Addr, bool) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	for _, bits := range t.lengths {
		if bits > dst.BitLen() {
			continue
		}
		if node, ok := t.nodes[netip.PrefixFrom(dst, bits).Masked()]; ok {
			return node, true
		}
	}
	return netip.Addr{}, false
}

// admitted returns the subnets that a sender may send to, which are this node's, and its own. A stranger has neither.
func (t *peerTable) admitted(sender netip.Addr) (own, theirs []netip.Prefix) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	if theirs = t.senders[sender]; theirs == nil {
		return nil, nil
	}
	return t.own, theirs
}

// judge returns whether a peer's packet is let in, or why not. Its source may be any address but one in a
// subnet that is not that peer's: a node port's client, or a service's address in an answer.
func (t *peerTable) judge(packet []byte, own, theirs []netip.Prefix) (reason, bool) {
	dst, ok := destination(packet)
	switch {
	case own == nil:
		return stranger, false
	case !ok || !ipmath.Within(own, dst):
		return misdirected, false
	}
	src := source(packet)
	if ipmath.Within(theirs, src) {
		return 0, true
	}
	_, taken := t.nodeOf(src)
	return forged, !taken && !ipmath.Within(own, src)
}

// source reads a packet that has a destination.
func source(packet []byte) netip.Addr {
	if packet[0]>>4 == 4 {
		return netip.AddrFrom4([4]byte(packet[12:16]))
	}
	return netip.AddrFrom16([16]byte(packet[8:24]))
}

func destination(packet []byte) (netip.Addr, bool) {
	switch {
	case len(packet) >= 20 && packet[0]>>4 == 4:
		return netip.AddrFrom4([4]byte(packet[16:20])), true
	case len(packet) >= 40 && packet[0]>>4 == 6:
		return netip.AddrFrom16([16]byte(packet[24:40])), true
	}
	return netip.Addr{}, false
}
