package udp

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"twill/internal/layout"
	"twill/subnet"
)

const (
	// maxSplit is how many packets one read is cut into at most: 64 KiB at TCP's usual least
	// segment size. A sender with smaller ones loses the rest, and sends it again.
	maxSplit = 128
	// maxSegments and maxPayload are the kernel's limits on one segmented send.
	maxSegments = 64
	maxPayload  = 1<<16 - 1 - 40 - 8
)

// outbound carries the packets of one TUN queue to the peers.
type outbound struct {
	peers   *peerTable
	sockets map[subnet.Family]*socket
	port    uint16
	mtu     int

	buffers [][]byte
	sizes   [maxSplit]int

	call     *batchCall
	to       sockaddr
	data     [maxSplit]unix.Iovec
	controls [maxSplit]segmentSize
	messages [maxSplit]message
}

// newOutbound packs its buffers an MTU apart, and lets each reach into those after it. The device's
// MTU may for a moment be larger than ours, and the library panics on a buffer that is too short.
func newOutbound(peers *peerTable, sockets map[subnet.Family]*socket, port uint16, mtu int) *outbound {
	return &outbound{peers: peers, sockets: sockets, port: port, mtu: mtu, buffers: carve(maxSplit, mtu, largest), call: newBatchCall(unix.SYS_SENDMMSG)}
}

// carve returns count buffers of one size, each a stride after the last.
func carve(count, stride, size int) [][]byte {
	all, buffers := make([]byte, (count-1)*stride+size), make([][]byte, count)
	for i := range buffers {
		buffers[i] = all[i*stride:][:size:size]
	}
	return buffers
}

func (o *outbound) run(q queue) error {
	for {
		n, err := q.Read(o.buffers, o.sizes[:], 0)
		// Any other error is that of one packet which could not be split.
		if err != nil && (errors.Is(err, os.ErrClosed) || errors.As(err, new(*fs.PathError))) {
			return fmt.Errorf("read from %s: %w", layout.TUN, err)
		}
		if n > 0 && o.sizes[0] <= o.mtu {
			o.send(n)
		} else {
			o.peers.drops[oversized].Add(uint64(max(n, 1)))
		}
	}
}

// send sends the packets of one read. They were cut from one large packet, so they have one
// destination, and one size but for the last.
func (o *outbound) send(count int) {
	node, ok := o.peers.nodeFor(o.buffers[0][:o.sizes[0]])
	if !ok {
		// The kernel's own multicasts, which every link gets, are no loss.
		if dst, _ := destination(o.buffers[0][:o.sizes[0]]); !dst.IsMulticast() {
			o.peers.drops[noPeer].Add(uint64(count))
		}
		return
	}
	s := o.sockets[subnet.FamilyOf(node)]
	o.to.set(node, o.port)
	for i := range count {
		o.data[i].Base = &o.buffers[i][0]
		o.data[i].SetLen(o.sizes[i])
	}
	sent := 0
	if s.segments && count > 1 {
		sent = o.sendFrom(s, 0, count, min(maxSegments, maxPayload/o.sizes[0]))
	}
	// The kernel refuses to segment for a path with a smaller MTU, or through IPsec. It takes
	// the same datagrams one by one, and fragments them.
	if sent < count {
		o.peers.drops[sendFailed].Add(uint64(count - o.sendFrom(s, sent, count, 1)))
	}
}

// sendFrom sends the packets from first up to end, perMessage to a message, and returns the
// index of the first that was not sent.
func (o *outbound) sendFrom(s *socket, first, end, perMessage int) int {
	perMessage = max(perMessage, 1)
	n := 0
	for i := first; i < end; i, n = i+perMessage, n+1 {
		var control *segmentSize
		if perMessage > 1 {
			control = &o.controls[n]
			*control = segmentSize{header: unix.Cmsghdr{Level: unix.SOL_UDP, Type: unix.UDP_SEGMENT}, size: uint32(o.sizes[i])}
			control.header.SetLen(unix.CmsgLen(2))
		}
		o.messages[n].set(&o.to, o.data[i:min(i+perMessage, end)], control)
	}
	for o.call.messages = o.messages[:n]; len(o.call.messages) > 0; o.call.messages = o.call.messages[o.call.done:] {
		if s.raw.Write(o.call.attempt) != nil || o.call.errno != 0 {
			break
		}
	}
	return min(first+(n-len(o.call.messages))*perMessage, end)
}
