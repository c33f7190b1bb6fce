package lab

import (
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"
)

// The ports on which a capture looks for a tunnel's packets.
const vxlanPort, udpPort = 8472, 8285

// A Packet is a TCP, UDP or IP-in-IP packet that passed a link.
type Packet struct {
	Link string
	// Stray says that a bridge flooded it to a host that it is not for.
	Outgoing, Stray bool
	Header
	// Inner is the packet that it carries, if it is a tunnel's.
	Inner *Header
	// Start is its first 256 bytes, from the IP header on.
	Start []byte
}

// A Header is what the lab reads of a packet.
type Header struct {
	From, To netip.AddrPort
	UDP      bool
	// SYN says that the packet opens a TCP connection, and SYNACK that it accepts one.
	SYN, SYNACK bool
}

// A Capture holds the packets that have passed a host's links.
type Capture struct {
	host *Host
	fd   int
}

// Capture starts to record on every link of the host.
func (h *Host) Capture() (*Capture, error) {
	c := &Capture{host: h}
	return c, h.Do(func() (err error) {
		const everyProtocol = unix.ETH_P_ALL << 8 // in network order
		if c.fd, err = unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, everyProtocol); err == nil {
			_ = unix.SetsockoptInt(c.fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 16<<20) // Without root, the default must do.
		}
		return err
	})
}

// Stop ends the capture and returns its packets, in order.
func (c *Capture) Stop() (packets []Packet, err error) {
	defer func() { err = errors.Join(err, unix.Close(c.fd)) }()
	names := map[int]string{}
	if err := c.host.Do(func() error {
		links, err := net.Interfaces()
		for _, l := range links {
			names[l.Index] = l.Name
		}
		return err
	}); err != nil {
		return nil, err
	}
	for buffer := make([]byte, 256); ; {
		n, from, err := unix.Recvfrom(c.fd, buffer, 0)
		if errors.Is(err, unix.EAGAIN) {
			return packets, nil
		} else if err != nil {
			return nil, err
		}
		if p, ok := parsePacket(buffer[:n]); ok {
			p.Start = slices.Clone(buffer[:n])
			link := from.(*unix.SockaddrLinklayer)
			p.Link, p.Outgoing = names[link.Ifindex], link.Pkttype == unix.PACKET_OUTGOING
			p.Stray = link.Pkttype == unix.PACKET_OTHERHOST && p.Link == "eth0"
			packets = append(packets, p)
		}
	}
}

func parsePacket(data []byte) (Packet, bool) {
	outer, payload, ok := parseHeader(data)
	p := Packet{Header: outer}
	const vxlanAndEthernet = 8 + 14
	if outer.To.Port() == vxlanPort {
		payload = payload[min(vxlanAndEthernet, len(payload)):]
	} else if outer.To.Port() != udpPort && outer.To.Port() != 0 {
		return p, ok
	}
	if inner, _, ok := parseHeader(payload); ok {
		p.Inner = &inner
	}
	return p, ok
}

// parseHeader also returns the payload of a packet that may be a tunnel's.
func parseHeader(data []byte) (h Header, payload []byte, ok bool) {
	var (
		from, to netip.Addr
		protocol byte
	)
	switch {
	case len(data) >= 20 && data[0] == 0x45:
		from, to, protocol, data = netip.AddrFrom4([4]byte(data[12:])), netip.AddrFrom4([4]byte(data[16:])), data[9], data[20:]
	case len(data) >= 40 && data[0]>>4 == 6:
		from, to, protocol, data = netip.AddrFrom16([16]byte(data[8:])), netip.AddrFrom16([16]byte(data[24:])), data[6], data[40:]
	}
	switch {
	case protocol == unix.IPPROTO_IPIP:
		return Header{From: netip.AddrPortFrom(from, 0), To: netip.AddrPortFrom(to, 0)}, data, true
	case protocol == unix.IPPROTO_UDP && len(data) >= 8:
		payload, h.UDP = data[8:], true
	case protocol == unix.IPPROTO_TCP && len(data) >= 20:
		const syn, ack = 0x02, 0x10
		h.SYN, h.SYNACK = data[13]&(syn|ack) == syn, data[13]&(syn|ack) == syn|ack
	default:
		return h, nil, false
	}
	h.From, h.To = netip.AddrPortFrom(from, binary.BigEndian.Uint16(data)), netip.AddrPortFrom(to, binary.BigEndian.Uint16(data[2:]))
	return h, payload, true
}

// Datagram returns an empty UDP packet over IPv4, as the udp backend would carry it.
func Datagram(from netip.Addr, to netip.AddrPort) []byte {
	packet := slices.Concat([]byte{0x45, 0, 0, 28, 0, 0, 0, 0, 64, unix.IPPROTO_UDP, 0, 0}, from.AsSlice(), to.Addr().AsSlice())
	sum := 0
	for word := range slices.Chunk(packet, 2) {
		sum += int(binary.BigEndian.Uint16(word))
	}
	binary.BigEndian.PutUint16(packet[10:], ^uint16(sum%0xffff))
	return append(binary.BigEndian.AppendUint16(append(packet, 0, 1), to.Port()), 0, 8, 0, 0)
}
