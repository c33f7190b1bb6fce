package takeover

import (
	"fmt"
	"net/netip"
	"os"
	"strings"

	"twill/subnet"
)

// SubnetFile returns flannel's subnet.env.
func SubnetFile(network subnet.Config, lease subnet.Lease, mtu int, masquerade bool) (text []byte) {
	for i, r := range network.Ranges {
		prefix, own := "FLANNEL_", lease.Blocks[i].Subnet
		if r.Family() == subnet.IPv6 {
			prefix += "IPV6_"
		}
		text = fmt.Appendf(text, "%sNETWORK=%s\n%[1]sSUBNET=%[3]s/%d\n", prefix, r.Network, subnet.Gateway(own), own.Bits())
	}
	return fmt.Appendf(text, "FLANNEL_MTU=%d\nFLANNEL_IPMASQ=%t\n", mtu, masquerade)
}

// ReadSubnetFile returns the subnets in a subnet.env, which may be missing.
func ReadSubnetFile(path string) []netip.Prefix {
	text, _ := os.ReadFile(path)
	return parseSubnetFile(string(text))
}

func parseSubnetFile(text string) (subnets []netip.Prefix) {
	for line := range strings.Lines(strings.TrimPrefix(text, "\ufeff")) {
		key, value, _ := strings.Cut(strings.TrimSpace(line), "=")
		p, err := netip.ParsePrefix(strings.Trim(value, `"'`))
		if err == nil && (key == "FLANNEL_SUBNET" || key == "FLANNEL_IPV6_SUBNET") {
			subnets = append(subnets, p.Masked())
		}
	}
	return subnets
}
