package isolation

import (
	"errors"
	"net/netip"

	"golang.org/x/sys/unix"

	"twill/internal/netfilter/nftable"
	"twill/internal/node/layout"
	"twill/internal/policy"
)

func countersName(d policy.Direction, f nftable.Family) string { return named("denied-"+d.String(), f) }

// Denials returns how many packets have been denied for each address of the node's pods, by direction. It is empty
// while no policy exists.
func Denials() (map[netip.Addr][2]uint64, error) {
	counts := map[netip.Addr][2]uint64{}
	for _, family := range []netip.Addr{netip.IPv4Unspecified(), netip.IPv6Unspecified()} {
		for _, d := range policy.Directions {
			elements, err := nftable.ReadElements(layout.PolicyTable, countersName(d, nftable.FamilyOf(family)))
			if err != nil && !errors.Is(err, unix.ENOENT) {
				return nil, nftable.Explain("read the counts of denials", err)
			}
			for _, e := range elements {
				if addr, ok := netip.AddrFromSlice(e.Key); ok && e.Counter != nil {
					both := counts[addr]
					both[d] = e.Counter.Packets
					counts[addr] = both
				}
			}
		}
	}
	return counts, nil
}
