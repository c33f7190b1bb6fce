package udp

import (
	"cmp"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"
)

const (
	// maxReceive is how many datagrams, each perhaps many joined by GRO, one call may return.
	maxReceive = 16
	// maxJoin is how many packets are offered together for coalescing.
	maxJoin = 64
	// virtioHeader is the room that an offloaded queue needs before each packet.
	virtioHeader = 10
	largest      = 1<<16 - 1
)

// inbound carries the datagrams of one socket to the TUN device.
type inbound struct {
	peers *peerTable
	queue queue

	call      *batchCall
	datagrams [][]byte
	from      [maxReceive]sockaddr
	data      [maxReceive]unix.Iovec
	controls  [maxReceive]segmentSize
	messages  [maxReceive]message

	// packets waits for the next write. Each of its buffers can grow to the largest packet, since
	// coalescing appends to the first of a flow; pages that are never touched cost nothing.
	packets [][]byte
}

func newInbound(peers *peerTable, q queue) *inbound {
	in := &inbound{
		peers: peers, queue: q, call: newBatchCall(unix.SYS_RECVMMSG),
		datagrams: carve(maxReceive, largest, largest), packets: carve(maxJoin, virtioHeader+largest, virtioHeader+largest)[:0],
	}
	for i := range in.messages {
		in.data[i].Base = &in.datagrams[i][0]
		in.data[i].SetLen(largest)
		in.arm(i)
	}
	in.call.messages = in.messages[:]
	return in
}

// arm readies a message, whose lengths the kernel overwrites.
func (in *inbound) arm(i int) {
	in.controls[i] = segmentSize{}
	in.messages[i].set(&in.from[i], in.data[i:i+1], &in.controls[i])
}

func (in *inbound) run(s *socket) error {
	for {
		if err := in.receive(s); err != nil {
			return fmt.Errorf("receive from peers: %w", err)
		}
	}
}

// receive waits for datagrams and delivers those that a peer sent to this node's subnet.
func (in *inbound) receive(s *socket) error {
	if err := s.raw.Read(in.call.attempt); err != nil {
		return err
	}
	for i := range in.call.done {
		in.take(in.from[i].addr(), in.datagrams[i][:in.messages[i].length], int(in.controls[i].size))
		in.arm(i)
	}
	in.flush()
	return nil
}

// take goes through one sender's datagrams, which GRO may have joined. They have one size, or 0 if there is one.
func (in *inbound) take(sender netip.Addr, data []byte, size int) {
	own, theirs := in.peers.admitted(sender)
	for size = cmp.Or(size, len(data)); len(data) > 0; {
		packet := data[:min(size, len(data))]
		data = data[len(packet):]
		if why, ok := in.peers.judge(packet, own, theirs); ok {
			in.add(packet)
		} else {
			in.peers.drops[why].Add(1)
		}
	}
}

func (in *inbound) add(packet []byte) {
	if len(in.packets) == maxJoin {
		in.flush()
	}
	n := len(in.packets)
	in.packets = in.packets[:n+1]
	in.packets[n] = append(in.packets[n][:virtioHeader], packet...)
}

func (in *inbound) flush() {
	if len(in.packets) > 0 {
		// A malformed packet, or a device that is down, loses packets as any link would. The
		// outbound side notices a device that is gone.
		_, _ = in.queue.Write(in.packets, virtioHeader)
		in.packets = in.packets[:0]
	}
}
