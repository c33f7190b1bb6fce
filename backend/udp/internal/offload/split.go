package offload

import (
	"cmp"
	"encoding/binary"

	"golang.org/x/sys/unix"
)

// Segments is one packet from the device, as the packets that go on the wire.
type Segments struct {
	// Packet starts with the IP header.
	Packet []byte
	// Each segment is a header of HeaderSize, and a payload of Size, which the last may not fill.
	Count, HeaderSize, Size int
	ipSize                  int
}

// Split reads what the device gave, and reports whether it makes sense. A packet that needs no cutting
// has its checksum filled in, and is one segment with an empty header.
func Split(data []byte) (Segments, bool) {
	if len(data) < HeaderSize+ipv4Size {
		return Segments{}, false
	}
	v, packet := readVirtio(data), data[HeaderSize:]
	start := int(v.checksumStart)
	if v.kind == unix.VIRTIO_NET_HDR_GSO_NONE {
		if v.flags&unix.VIRTIO_NET_HDR_F_NEEDS_CSUM != 0 {
			if start+int(v.checksumOffset)+2 > len(packet) {
				return Segments{}, false
			}
			// To UDP, 0 means that there is no checksum.
			put16(packet, start+int(v.checksumOffset), cmp.Or(sum(packet[start:])^0xffff, 0xffff))
		}
		return Segments{Packet: packet, Count: 1, Size: len(packet)}, true
	}
	tcp := v.kind == unix.VIRTIO_NET_HDR_GSO_TCPV4 && isIPv4(packet) && start >= ipv4Size || v.kind == unix.VIRTIO_NET_HDR_GSO_TCPV6 && start >= ipv6Size
	if !tcp || v.segmentSize == 0 || start+tcpSize > len(packet) {
		return Segments{}, false
	}
	s := Segments{Packet: packet, HeaderSize: start + tcpHeaderSize(packet[start:]), Size: int(v.segmentSize), ipSize: start}
	s.Count = (len(packet) - s.HeaderSize + s.Size - 1) / s.Size
	return s, s.HeaderSize >= start+tcpSize && s.Count > 0
}

// Cut writes the header of one segment, and returns its payload.
func (s *Segments) Cut(i int, header []byte) (payload []byte) {
	if s.HeaderSize == 0 {
		return s.Packet
	}
	payload = s.Packet[s.HeaderSize+i*s.Size:]
	payload = payload[:min(s.Size, len(payload))]
	copy(header, s.Packet[:s.HeaderSize])
	ip, tcp := header[:s.ipSize], header[s.ipSize:s.HeaderSize]
	if isIPv4(ip) {
		put16(ip, ipv4ID, get16(ip, ipv4ID)+i)
	}
	setLength(ip, s.HeaderSize+len(payload))
	binary.BigEndian.PutUint32(tcp[tcpSequence:], sequence(tcp)+uint32(i*s.Size))
	if i > 0 {
		tcp[tcpFlags] &^= cwr
	}
	if i < s.Count-1 {
		tcp[tcpFlags] &^= fin | psh
	}
	// The checksum's field comes with the sum of the pseudo-header, which has the whole packet's length.
	whole := len(s.Packet) - s.ipSize
	put16(tcp, tcpChecksum, ^fold(sum(tcp)+sum(payload)+(0xffff-whole)+len(tcp)+len(payload)))
	return payload
}
