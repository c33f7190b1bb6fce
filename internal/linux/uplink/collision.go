package uplink

import (
	"fmt"
	"slices"

	"twill/internal/ipmath"
	"twill/internal/linux/kernel"
	"twill/subnet"
)

// CheckCollisions refuses a network that would take the addresses of one of the node's own links. A local DNS cache
// may hold a service's address.
func CheckCollisions(network subnet.Config, kubernetes bool) error {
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
		isService := i >= len(network.Ranges)
		c := all.first(func(c candidate) bool {
			return p.Contains(c.prefix.Addr()) && (!isService || !kernel.IsStandIn(c.prefix, c.link.Name))
		})
		if c == nil {
			continue
		}
		name, flag := "pod", "--network"
		if isService {
			name, flag = "service", "--service-network"
		}
		if kubernetes {
			return fmt.Errorf("the %s network %s holds the address of %s, %s; if that is not the cluster's real range, give it in the net-conf.json of twill's ConfigMap", name, p, c.link.Name, c.prefix)
		}
		free, _ := ipmath.FreeLike(p, taken)
		return fmt.Errorf("the %s network %s holds the address of %s, %s; move it to a free range, for example with: twill network set %s %s",
			name, p, c.link.Name, c.prefix, flag, free)
	}
	return nil
}
