package offload

import (
	"bytes"

	"golang.org/x/sys/unix"
)

// mostJoined is the kernel's limit on the datagrams in one UDP packet.
const mostJoined = 64

// Kinds says which packets a device takes joined.
type Kinds struct{ TCP, UDP bool }

// A Run is packets that follow each other in one flow, and so can cross the kernel as one.
type Run struct {
	Kinds
	header [HeaderSize]byte
	// parts holds the virtio header, the first packet, and the payload of each other one.
	parts [][]byte
	first shape
	// size is that of the whole, and pushed has the PSH flag if any packet had.
	size   int
	pushed byte
	// open says that all payloads so far are of one size.
	open bool
}

// A shape is where a packet's parts are. It is the zero value for one that is never joined.
type shape struct {
	protocol           byte
	ipSize, headerSize int
}

func (k Kinds) shapeOf(packet []byte) (s shape) {
	switch {
	case len(packet) > ipv4Size && packet[0] == 0x45 && get16(packet, ipv4Length) == len(packet) && get16(packet, ipv4Fragment)&^dontFragment == 0:
		s.protocol, s.ipSize = packet[ipv4Protocol], ipv4Size
	case len(packet) > ipv6Size && packet[0]>>4 == 6 && get16(packet, ipv6Length) == len(packet)-ipv6Size:
		s.protocol, s.ipSize = packet[ipv6Protocol], ipv6Size
	}
	switch rest := packet[s.ipSize:]; {
	case k.TCP && s.protocol == unix.IPPROTO_TCP && len(rest) > tcpSize && rest[tcpFlags]&^psh == ack && tcpHeaderSize(rest) >= tcpSize && tcpHeaderSize(rest) < len(rest):
		s.headerSize = s.ipSize + tcpHeaderSize(rest)
	case k.UDP && s.protocol == unix.IPPROTO_UDP && len(rest) > udpSize && get16(rest, udpLength) == len(rest) && get16(rest, udpChecksum) != 0:
		s.headerSize = s.ipSize + udpSize
	default:
		return shape{}
	}
	return s
}

// intact checks a packet's checksums. Those of a joined packet are not checked again.
func (s shape) intact(packet []byte) bool {
	ip, rest := packet[:s.ipSize], packet[s.ipSize:]
	return (!isIPv4(ip) || sum(ip) == 0xffff) && fold(pseudoSum(ip, s.protocol, len(rest))+sum(rest)) == 0xffff
}

// Add takes a packet, and reports whether it could. An empty run takes any.
func (r *Run) Add(packet []byte) bool {
	s := r.shapeOf(packet)
	if len(r.parts) == 0 {
		r.parts, r.first, r.size, r.pushed, r.open = append(r.parts, r.header[:], packet), s, len(packet), 0, s != shape{}
		return true
	}
	first, count := r.parts[1], len(r.parts)-1
	if !r.open || s != r.first || len(packet) > len(first) || count == mostJoined || r.size+len(packet)-s.headerSize > Largest ||
		!r.follows(packet) || !s.intact(packet) || count == 1 && !s.intact(first) {
		return false
	}
	if s.protocol == unix.IPPROTO_TCP {
		r.pushed |= packet[s.ipSize+tcpFlags] & psh
	}
	r.parts, r.size, r.open = append(r.parts, packet[s.headerSize:]), r.size+len(packet)-s.headerSize, len(packet) == len(first)
	return true
}

// follows reports whether cutting the run up again would give a packet of its shape its headers back.
func (r *Run) follows(packet []byte) bool {
	first, at := r.parts[1], r.first.ipSize
	same := func(from, to int) bool { return bytes.Equal(first[from:to], packet[from:to]) }
	const ports = 4
	if isIPv4(first) {
		// The id of a packet that may not be fragmented means nothing.
		next := get16(first, ipv4Fragment) == dontFragment || get16(packet, ipv4ID) == (get16(first, ipv4ID)+len(r.parts)-1)&0xffff
		if !next || !same(0, ipv4Length) || !same(ipv4Fragment, ipv4Checksum) || !same(ipv4Addrs, at+ports) {
			return false
		}
	} else if !same(0, ipv6Length) || !same(ipv6Protocol, at+ports) {
		return false
	}
	return r.first.protocol == unix.IPPROTO_UDP || sequence(packet[at:]) == sequence(first[at:])+uint32(r.size-r.first.headerSize) &&
		same(at+tcpAck, at+tcpFlags) && same(at+tcpWindow, at+tcpChecksum) && same(at+tcpChecksum+2, r.first.headerSize)
}

// Take empties the run, and returns the parts of what to write to the device, if anything. They are
// good until the next Add.
func (r *Run) Take() [][]byte {
	parts, v := r.parts, virtio{}
	if r.parts = parts[:0]; len(parts) > 2 {
		s, first := r.first, parts[1]
		ip, rest := first[:s.ipSize], first[s.ipSize:]
		v = virtio{
			flags: unix.VIRTIO_NET_HDR_F_NEEDS_CSUM, kind: unix.VIRTIO_NET_HDR_GSO_TCPV6, headerSize: uint16(s.headerSize),
			segmentSize: uint16(len(first) - s.headerSize), checksumStart: uint16(s.ipSize), checksumOffset: uint16(checksumOffset(s.protocol)),
		}
		if s.protocol == unix.IPPROTO_UDP {
			v.kind = unix.VIRTIO_NET_HDR_GSO_UDP_L4
			put16(rest, udpLength, r.size-s.ipSize)
		} else if rest[tcpFlags] |= r.pushed; isIPv4(ip) {
			v.kind = unix.VIRTIO_NET_HDR_GSO_TCPV4
		}
		setLength(ip, r.size)
		put16(rest, int(v.checksumOffset), fold(pseudoSum(ip, s.protocol, r.size-s.ipSize)))
	}
	v.write(r.header[:])
	return parts
}
