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

// FreeLike returns a private range of the size of another that overlaps none of those taken: that
// range itself if it can, or else one near it. If there is none it returns that range and false.
func FreeLike(like netip.Prefix, taken []netip.Prefix) (netip.Prefix, bool) {
	starts := []string{"10.244.0.0", "10.0.0.0", "172.16.0.0", "192.168.0.0"}
	if like.Addr().Is6() {
		starts = []string{"fd00:10:244::", "fd77::"}
	}
	const tries = 256
	for _, start := range append([]string{like.Addr().String()}, starts...) {
		p := netip.PrefixFrom(netip.MustParseAddr(start), like.Bits()).Masked()
		for i := 0; i < tries && p.Addr().IsPrivate(); i, p = i+1, Next(p) {
			if !slices.ContainsFunc(taken, p.Overlaps) {
				return p, true
			}
		}
	}
	return like, false
}
