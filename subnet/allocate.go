package subnet

import (
	"iter"
	"net/netip"
	"slices"

	"twill/internal/ipmath"
)

// Covers reports whether a prefix is a part of the network, of any size.
func (r Range) Covers(p netip.Prefix) bool {
	return r.Network.Contains(p.Addr()) && p.Bits() > r.Network.Bits()
}

// Holds reports whether the range may give a node this subnet.
func (r Range) Holds(subnet netip.Prefix) bool {
	return subnet.Bits() == r.First.Bits() && subnet == subnet.Masked() && r.Network.Contains(subnet.Addr()) &&
		!subnet.Addr().Less(r.First.Addr()) && !r.Last.Addr().Less(subnet.Addr())
}

// Free yields, lowest first, the range's subnets that overlap none of those taken, which may be
// of any length and family.
func (r Range) Free(taken []netip.Prefix) iter.Seq[netip.Prefix] {
	taken = slices.DeleteFunc(slices.Clone(taken), func(p netip.Prefix) bool { return !p.Overlaps(r.Network) })
	slices.SortFunc(taken, netip.Prefix.Compare)
	return func(yield func(netip.Prefix) bool) {
		ahead := taken
		for candidate := r.First; r.Holds(candidate); candidate = ipmath.Next(candidate) {
			for len(ahead) > 0 && ipmath.Last(ahead[0]).Less(candidate.Addr()) {
				ahead = ahead[1:]
			}
			if len(ahead) > 0 && ahead[0].Overlaps(candidate) {
				// One taken prefix may cover more candidates than could ever be counted.
				candidate = netip.PrefixFrom(ipmath.Last(ahead[0]), candidate.Bits()).Masked()
			} else if !yield(candidate) {
				return
			}
		}
	}
}
