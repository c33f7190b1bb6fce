// Package ipmath does the arithmetic on addresses that net/netip leaves out.
package ipmath

import (
	"net/netip"
	"slices"
)

// Last returns the highest address of a prefix.
func Last(p netip.Prefix) netip.Addr {
	b := p.Addr().AsSlice()
	for bit := p.Bits(); bit < len(b)*8; bit++ {
		b[bit/8] |= 0x80 >> (bit % 8)
	}
	addr, _ := netip.AddrFromSlice(b)
	return addr
}

// Next returns the prefix of the same length that follows p. It is invalid past the last one.
func Next(p netip.Prefix) netip.Prefix { return netip.PrefixFrom(Last(p).Next(), p.Bits()) }

// Host returns the prefix that holds one address.
func Host(addr netip.Addr) netip.Prefix { return netip.PrefixFrom(addr, addr.BitLen()) }

// Default returns the prefix that holds every address of addr's family.
func Default(addr netip.Addr) netip.Prefix { return netip.PrefixFrom(addr, 0).Masked() }

// Within reports whether any of the prefixes holds addr.
func Within(prefixes []netip.Prefix, addr netip.Addr) bool {
	return slices.ContainsFunc(prefixes, func(p netip.Prefix) bool { return p.Contains(addr) })
}
