package layout

import (
	"fmt"
	"slices"
	"strings"

	"twill/subnet"
)

// The devices of the udp and ipip backends.
const (
	TUN  = "flannel0"
	IPIP = "flannel.ipip"
)

// KubeIPVS is the device on which kube-proxy binds service addresses. They are not the node's own.
const KubeIPVS = "kube-ipvs0"

// Tunnel returns the device that carries one family, or "" if the backend has none.
func Tunnel(c subnet.BackendConfig, family subnet.Family) string {
	suffix := map[subnet.Family]string{subnet.IPv6: "-v6"}[family]
	switch c.Type {
	case subnet.UDP:
		return TUN
	case subnet.IPIP:
		return IPIP
	case subnet.VXLAN:
		return fmt.Sprintf("flannel%s.%d", suffix, c.VNI)
	case subnet.WireGuard:
		return "flannel-wg" + map[bool]string{false: suffix}[c.SharesDevice()]
	default:
		return ""
	}
}

// Tunnels returns the devices that a network's backend has.
func Tunnels(c subnet.Config) (names []string) {
	for _, r := range c.Ranges {
		if name := Tunnel(c.Backend, r.Family()); name != "" && !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return names
}

// IsPodVeth reports whether a name has the form that twill gives to the node's end of a pod's veth pair. Another
// link may have such a name too.
func IsPodVeth(name string) bool {
	const digits = 11
	hash, ok := strings.CutPrefix(name, "veth")
	return ok && len(hash) == digits && strings.Trim(hash, "0123456789abcdef") == ""
}

// IsOverlay reports whether a name is that of the bridge or of any backend's device.
func IsOverlay(name string) bool {
	return name == Bridge || strings.HasPrefix(name, "flannel")
}
