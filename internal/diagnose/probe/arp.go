package probe

import (
	"bytes"
	"errors"
	"net"
	"net/netip"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// Twin returns the MAC of another machine on a link that has one of our IPv4 addresses, or nil. It asks
// as RFC 5227 does, from no address, so that nobody learns anything from the question.
func Twin(link *net.Interface, addr netip.Addr, patience time.Duration) (net.HardwareAddr, error) {
	const (
		arp     = unix.ETH_P_ARP>>8 | unix.ETH_P_ARP&0xff<<8 // in network order
		macSize = 6
	)
	if len(link.HardwareAddr) != macSize || !addr.Is4() {
		return nil, nil
	}
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, arp)
	if err != nil {
		return nil, err
	}
	socket := os.NewFile(uintptr(fd), "arp")
	defer socket.Close()
	everyone := &unix.SockaddrLinklayer{Protocol: arp, Ifindex: link.Index, Halen: macSize, Addr: [8]byte{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}}
	// Ethernet, IPv4, the two sizes, and a request; then the sender's and the target's MAC and address.
	question := slices.Concat([]byte{0, 1, 8, 0, macSize, 4, 0, 1}, link.HardwareAddr, make([]byte, 4+macSize), addr.AsSlice())
	if err := errors.Join(unix.Bind(fd, everyone), unix.Sendto(fd, question, 0, everyone), socket.SetDeadline(time.Now().Add(patience))); err != nil {
		return nil, err
	}
	for packet := make([]byte, len(question)); ; {
		n, err := socket.Read(packet)
		if errors.Is(err, os.ErrDeadlineExceeded) {
			return nil, nil
		} else if err != nil {
			return nil, err
		}
		if mac, sender := net.HardwareAddr(packet[8:14]), packet[14:18]; n == len(packet) && bytes.Equal(sender, addr.AsSlice()) && !isOwn(mac) {
			return mac, nil
		}
	}
}

// isOwn reports a card of this machine. Linux answers for any of its addresses on every link.
func isOwn(mac net.HardwareAddr) bool {
	links, _ := net.Interfaces() // Without them, a twin is reported that may be none.
	return slices.ContainsFunc(links, func(l net.Interface) bool { return bytes.Equal(l.HardwareAddr, mac) })
}
