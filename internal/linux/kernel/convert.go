// Package kernel reads and writes the network state that several parts of twill share: routes,
// addresses, sysctls and modules. Everything acts on the calling thread's network namespace.
package kernel

import (
	"errors"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
)

// Addr converts an address from a library. Nil gives the zero Addr.
func Addr(ip net.IP) netip.Addr {
	addr, _ := netip.AddrFromSlice(ip)
	return addr.Unmap()
}

// Prefix converts a network from a library, keeping its host bits. Nil gives the zero Prefix.
func Prefix(n *net.IPNet) netip.Prefix {
	if n == nil {
		return netip.Prefix{}
	}
	bits, _ := n.Mask.Size()
	return netip.PrefixFrom(Addr(n.IP), bits)
}

// IPNet converts a prefix for a library, keeping its host bits.
func IPNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}
}

// dumpAttempts bounds the repeats of a listing that other writers keep interrupting.
const dumpAttempts = 10

// Dump repeats a netlink listing until no concurrent change interrupts it.
func Dump[T any](list func() (T, error)) (result T, err error) {
	for range dumpAttempts {
		if result, err = list(); !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	return result, err
}
