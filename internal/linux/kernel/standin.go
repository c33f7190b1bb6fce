package kernel

import (
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// IsStandIn reports whether the node holds an address only so that a local program can listen on it, as a DNS cache
// does with that of the cluster's DNS service. Such an address is alone in its prefix, and its link either leads
// nowhere or has another address to speak from. What cannot be read is no stand-in.
func IsStandIn(addr netip.Prefix, linkName string) bool {
	if !addr.IsSingleIP() {
		return false
	}
	link, _ := FindLink(linkName)
	if link == nil {
		return false
	}
	addrs, _ := Addresses(link)
	if slices.ContainsFunc(addrs, func(p netip.Prefix) bool { return p.Addr().Is4() == addr.Addr().Is4() && !p.IsSingleIP() }) {
		return true
	}
	routes, err := Dump(func() ([]netlink.Route, error) {
		filter := &netlink.Route{LinkIndex: link.Attrs().Index, Table: unix.RT_TABLE_UNSPEC}
		return netlink.RouteListFiltered(netlink.FAMILY_ALL, filter, netlink.RT_FILTER_OIF|netlink.RT_FILTER_TABLE)
	})
	return err == nil && !slices.ContainsFunc(routes, func(r netlink.Route) bool { return r.Protocol != unix.RTPROT_KERNEL })
}
