package daemon

import (
	"fmt"
	"net/netip"
	"slices"

	"twill/internal/ipmath"
	"twill/subnet"
)

// checkCollisions refuses a network that would take the addresses of one of the node's own links.
func checkCollisions(network subnet.Config) error {
	all, err := listCandidates()
	if err != nil {
		return err
	}
	taken := slices.Concat(network.Networks(), network.ServiceNetworks())
	ours := len(taken)
	for _, c := range all {
		taken = append(taken, c.prefix.Masked())
	}
	for i, p := range taken[:ours] {
		c := all.first(func(c candidate) bool { return p.Contains(c.prefix.Addr()) })
		if c == nil {
			continue
		}
		name, flag := "pod", "--network"
		if i >= len(network.Ranges) {
			name, flag = "service", "--service-network"
		}
		return fmt.Errorf("the %s network %s holds the address of %s, %s; move it to a free range, for example with: twill network set %s %s",
			name, p, c.link.Name, c.prefix, flag, suggestRange(p, taken))
	}
	return nil
}

// suggestRange returns a private range of the same size that overlaps none of those taken.
func suggestRange(like netip.Prefix, taken []netip.Prefix) netip.Prefix {
	starts := []string{"10.244.0.0", "10.0.0.0", "172.16.0.0", "100.64.0.0"}
	if like.Addr().Is6() {
		starts = []string{"fd00:10:244::", "fd77::"}
	}
	const tries = 256
	for _, start := range starts {
		p := netip.PrefixFrom(netip.MustParseAddr(start), like.Bits()).Masked()
		for i := 0; i < tries && (p.Addr().IsPrivate() || i == 0); i, p = i+1, ipmath.Next(p) {
			if !slices.ContainsFunc(taken, p.Overlaps) {
				return p
			}
		}
	}
	return like
}
