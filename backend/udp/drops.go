package udp

import "sync/atomic"

// A reason is why the daemon drops a packet.
type reason uint8

const (
	// On the way out: no peer has the destination, the packet is over the MTU, or the socket refuses it.
	noPeer reason = iota
	oversized
	sendFailed
	// On the way in: the sender is no peer, or the packet is not an IP packet for this node's subnet.
	stranger
	misdirected
	// Or its source is in a subnet that is not the sender's.
	forged
	reasons
)

// drops counts packets by reason.
type drops [reasons]atomic.Uint64

// Drops implements backend.DropCounter.
func (b *Backend) Drops() map[string]uint64 {
	counts := map[string]uint64{}
	for r, name := range [reasons]string{noPeer: "no-peer", oversized: "too-big", sendFailed: "send-failed", stranger: "unknown-sender", misdirected: "not-for-this-node", forged: "forged-source"} {
		counts[name] = b.peers.drops[r].Load()
	}
	return counts
}
