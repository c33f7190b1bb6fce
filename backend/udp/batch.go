package udp

import (
	"net/netip"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"twill/backend/udp/internal/offload"
)

const (
	// maxSegments and maxPayload are the kernel's limits on one segmented send.
	maxSegments = 64
	maxPayload  = offload.Largest - 40 - 8
	// maxDatagrams is how many a batch holds.
	maxDatagrams = 256
)

// A batch gathers datagrams for one call of sendmmsg. Those of one size that follow each other to one
// peer share a message, which crosses the kernel as one packet.
type batch struct {
	socket *socket
	lost   *atomic.Uint64

	headers     [offload.Largest]byte
	headersUsed int
	// data has two entries for each datagram: its header and its payload.
	data      [2 * maxDatagrams]unix.Iovec
	datagrams int
	trains    [maxDatagrams]train
	messages  [maxDatagrams]message
	count     int
}

// A train is the datagrams of one message.
type train struct {
	node               netip.Addr
	first, count, size int
	// full says that the last datagram is a shorter one.
	full    bool
	name    sockaddr
	control segmentSize
}

// reserve makes room for one more datagram, and returns the place for its header.
func (b *batch) reserve(headerSize int) []byte {
	if b.datagrams == maxDatagrams || b.headersUsed+headerSize > len(b.headers) {
		b.flush()
	}
	b.headersUsed += headerSize
	return b.headers[b.headersUsed-headerSize : b.headersUsed]
}

func (b *batch) add(node netip.Addr, header, payload []byte) {
	size, t := len(header)+len(payload), &b.trains[max(b.count-1, 0)]
	if b.count == 0 || !b.socket.segments || t.node != node || t.full || size > t.size || t.count == maxSegments || t.count*t.size+size > maxPayload {
		t = &b.trains[b.count]
		*t = train{node: node, first: b.datagrams, size: size}
		b.count++
	}
	t.count, t.full = t.count+1, size < t.size
	b.data[2*b.datagrams], b.data[2*b.datagrams+1] = vector(header), vector(payload)
	b.datagrams++
}

func vector(data []byte) unix.Iovec {
	return unix.Iovec{Base: unsafe.SliceData(data), Len: uint64(len(data))}
}

// flush never waits: a socket that is full loses packets, as a router's queue does.
func (b *batch) flush() {
	for i := range b.count {
		t, control := &b.trains[i], (*segmentSize)(nil)
		if t.name.set(t.node, b.socket.port); t.count > 1 {
			control = &t.control
			control.set(t.size)
		}
		b.messages[i].set(&t.name, b.data[2*t.first:][:2*t.count], control)
	}
	for i := 0; i < b.count; {
		sent := b.socket.call(unix.SYS_SENDMMSG, b.messages[i:b.count])
		if sent == 0 {
			b.sendSingly(&b.trains[i], b.messages[i:i+1])
		}
		i += max(sent, 1)
	}
	b.headersUsed, b.datagrams, b.count = 0, 0, 0
}

// sendSingly follows a refusal. The kernel does not segment for a path with a smaller MTU, or through IPsec.
// It takes the same datagrams one by one, and fragments them.
func (b *batch) sendSingly(t *train, m []message) {
	for i := range t.count {
		if m[0].set(&t.name, b.data[2*(t.first+i):][:2], nil); b.socket.call(unix.SYS_SENDMMSG, m) == 0 {
			b.lost.Add(uint64(t.count - i))
			return
		}
	}
}
