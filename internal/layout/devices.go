package layout

import (
	"fmt"
	"strings"

	"twill/subnet"
)

// TUN is the udp backend's device.
const TUN = "flannel0"

// KubeIPVS is the device on which kube-proxy binds service addresses. They are not the node's own.
const KubeIPVS = "kube-ipvs0"

// VXLAN returns the name of the vxlan backend's device for one family.
func VXLAN(family subnet.Family, vni int) string {
	if family == subnet.IPv6 {
		return fmt.Sprintf("flannel-v6.%d", vni)
	}
	return fmt.Sprintf("flannel.%d", vni)
}

// Tunnels returns the devices that a network's backend has.
func Tunnels(c subnet.Config) []string {
	var names []string
	switch c.Backend.Type {
	case subnet.UDP:
		names = append(names, TUN)
	case subnet.VXLAN:
		for _, r := range c.Ranges {
			names = append(names, VXLAN(r.Family(), c.Backend.VNI))
		}
	case subnet.HostGW:
	}
	return names
}

// IsOverlay reports whether a name is that of the bridge or of any backend's device.
func IsOverlay(name string) bool {
	return name == Bridge || strings.HasPrefix(name, "flannel")
}
