// Package offload does a network card's work for a TUN device: it cuts large packets into those that go on
// the wire, and joins them again. It writes only headers, and leaves each payload where it is.
package offload

import (
	"encoding/binary"
	"math/bits"

	"golang.org/x/sys/unix"
)

const (
	// HeaderSize is that of the virtio header, which comes before each packet of the device.
	HeaderSize = 10
	// Largest is the size of the largest packet.
	Largest = 1<<16 - 1
)

// The sizes of headers without options, and where their fields are.
const (
	ipv4Size, ipv4Length, ipv4ID, ipv4Fragment, ipv4Protocol, ipv4Checksum, ipv4Addrs = 20, 2, 4, 6, 9, 10, 12
	ipv6Size, ipv6Length, ipv6Protocol, ipv6Addrs                                     = 40, 4, 6, 8
	tcpSize, tcpSequence, tcpAck, tcpWords, tcpFlags, tcpWindow, tcpChecksum          = 20, 4, 8, 12, 13, 14, 16
	udpSize, udpLength, udpChecksum                                                   = 8, 4, 6

	dontFragment       = 0x4000
	fin, psh, ack, cwr = 0x01, 0x08, 0x10, 0x80
)

// virtio is the kernel's struct virtio_net_hdr.
type virtio struct {
	flags, kind                                            uint8
	headerSize, segmentSize, checksumStart, checksumOffset uint16
}

func readVirtio(b []byte) virtio {
	field := binary.NativeEndian.Uint16
	return virtio{b[0], b[1], field(b[2:]), field(b[4:]), field(b[6:]), field(b[8:])}
}

func (v virtio) write(b []byte) {
	b[0], b[1] = v.flags, v.kind
	for i, field := range [...]uint16{v.headerSize, v.segmentSize, v.checksumStart, v.checksumOffset} {
		binary.NativeEndian.PutUint16(b[2+2*i:], field)
	}
}

func get16(b []byte, at int) int     { return int(binary.BigEndian.Uint16(b[at:])) }
func put16(b []byte, at, value int)  { binary.BigEndian.PutUint16(b[at:], uint16(value)) }
func isIPv4(packet []byte) bool      { return packet[0]>>4 == 4 }
func tcpHeaderSize(tcp []byte) int   { return int(tcp[tcpWords]>>4) * 4 }
func sequence(tcp []byte) (n uint32) { return binary.BigEndian.Uint32(tcp[tcpSequence:]) }

// setLength gives an IP header the length of its packet.
func setLength(ip []byte, total int) {
	if !isIPv4(ip) {
		put16(ip, ipv6Length, total-ipv6Size)
		return
	}
	put16(ip, ipv4Length, total)
	put16(ip, ipv4Checksum, 0)
	put16(ip, ipv4Checksum, ^sum(ip))
}

// pseudoSum adds up what TCP's and UDP's checksums cover of an IP header.
func pseudoSum(ip []byte, protocol byte, length int) int {
	if isIPv4(ip) {
		return sum(ip[ipv4Addrs:ipv4Size]) + int(protocol) + length
	}
	return sum(ip[ipv6Addrs:ipv6Size]) + int(protocol) + length
}

func checksumOffset(protocol byte) int {
	if protocol == unix.IPPROTO_TCP {
		return tcpChecksum
	}
	return udpChecksum
}

// sum returns the ones' complement sum of data's 16-bit words. That is the same in either byte order, but
// for a swap at the end, so it adds whole machine words.
func sum(data []byte) int {
	var total, carry uint64
	for ; len(data) >= 64; data = data[64:] {
		total, carry = bits.Add64(total, binary.LittleEndian.Uint64(data), 0)
		total, carry = bits.Add64(total, binary.LittleEndian.Uint64(data[8:]), carry)
		total, carry = bits.Add64(total, binary.LittleEndian.Uint64(data[16:]), carry)
		total, carry = bits.Add64(total, binary.LittleEndian.Uint64(data[24:]), carry)
		total, carry = bits.Add64(total, binary.LittleEndian.Uint64(data[32:]), carry)
		total, carry = bits.Add64(total, binary.LittleEndian.Uint64(data[40:]), carry)
		total, carry = bits.Add64(total, binary.LittleEndian.Uint64(data[48:]), carry)
		total, carry = bits.Add64(total, binary.LittleEndian.Uint64(data[56:]), carry)
		total, carry = bits.Add64(total, 0, carry)
		total += carry
	}
	total = total>>32 + total&0xffffffff
	for ; len(data) >= 4; data = data[4:] {
		total += uint64(binary.LittleEndian.Uint32(data))
	}
	for i, b := range data {
		total += uint64(b) << (8 * i)
	}
	return int(bits.ReverseBytes16(uint16(fold(int(total)))))
}

// fold brings a sum of sums down to 16 bits.
func fold(total int) int {
	for total > 0xffff {
		total = total>>16 + total&0xffff
	}
	return total
}
