package podbridge

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/daemon/internal/lease"
	"twill/internal/ipmath"
	"twill/internal/linux/kernel"
	"twill/internal/node/layout"
	"twill/internal/reconcile/loop"
	"twill/internal/reconcile/publish"
	"twill/internal/reconcile/repair"
)

// newStrayLoop returns the loop that removes other programs' routes from twill's devices, and their addresses from
// the pods' veths. DHCP clients that manage every link add both.
func (k *Keeper) newStrayLoop(env *loop.Env) *loop.Loop {
	strays := env.New(loop.Options{
		Name:    "strays",
		Part:    env.Health.Warning("strays"),
		Inputs:  []publish.Source{k.Node()},
		Sync:    k.removeStrays,
		Spacing: 250 * time.Millisecond,
		Repairs: true,
	})
	k.in.Events.Recheck(strays, func(e kernel.Event) bool {
		// An address's event names no link.
		return e.Subject == kernel.Node && e.Link == "" || e.OwnLink && !e.Ours && !e.Deleted
	})
	return strays
}

func (k *Keeper) removeStrays(context.Context) error {
	node, known := k.node.Get()
	if !known {
		return loop.ErrWaiting
	}
	all, err := kernel.Links()
	if err != nil {
		return err
	}
	devices, veths := map[int]string{}, map[int]string{}
	for _, link := range all {
		if a := link.Attrs(); a.Name == layout.Bridge || slices.Contains(layout.Tunnels(node.Network), a.Name) {
			devices[a.Index] = a.Name
		}
	}
	for _, link := range all {
		if a := link.Attrs(); link.Type() == "veth" && devices[a.MasterIndex] == layout.Bridge {
			devices[a.Index], veths[a.Index] = a.Name, a.Name
		}
	}
	return errors.Join(k.removeAddresses(veths), k.removeRoutes(node, devices))
}

// removeAddresses takes the IPv4 addresses off some links, which are named by index. A pod's veth has IPv6 off.
func (k *Keeper) removeAddresses(links map[int]string) error {
	addrs, err := kernel.Dump(func() ([]netlink.Addr, error) { return netlink.AddrList(nil, netlink.FAMILY_V4) })
	if err != nil {
		return fmt.Errorf("list addresses: %w", err)
	}
	var errs []error
	for _, a := range addrs {
		name := fmt.Sprint(a.IPNet, " on ", links[a.LinkIndex])
		if links[a.LinkIndex] == "" || !k.strays.Witness(repair.Address, name) {
			continue
		}
		link := &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: a.LinkIndex}}
		err := netlink.AddrDel(link, &netlink.Addr{IPNet: a.IPNet})
		if err != nil && !errors.Is(err, unix.EADDRNOTAVAIL) && !errors.Is(err, unix.ENODEV) {
			errs = append(errs, fmt.Errorf("remove address %s: %w", name, err))
		}
	}
	return errors.Join(errs...)
}

// removeRoutes looks only at the main table. Another one is consulted only where its owner says so.
func (k *Keeper) removeRoutes(node lease.Node, links map[int]string) error {
	routes, err := kernel.Dump(func() ([]netlink.Route, error) { return netlink.RouteList(nil, netlink.FAMILY_ALL) })
	if err != nil {
		return fmt.Errorf("list routes: %w", err)
	}
	var errs []error
	for _, r := range routes {
		link := links[r.LinkIndex]
		if link == "" || !isStray(r, link, node) {
			continue
		}
		name := fmt.Sprint(r.Dst, " on ", link)
		if !k.strays.Witness(repair.Route, name) {
			continue
		}
		r.Flags &= unix.RTNH_F_ONLINK // The kernel refuses the flags that only it may set.
		if err := netlink.RouteDel(&r); err != nil && !errors.Is(err, unix.ESRCH) && !errors.Is(err, unix.ENODEV) {
			errs = append(errs, fmt.Errorf("remove the route to %s: %w", name, err))
		}
	}
	return errors.Join(errs...)
}

// isStray judges a route on one of twill's devices.
func isStray(r netlink.Route, link string, node lease.Node) bool {
	dst, gateway := kernel.Prefix(r.Dst), kernel.Addr(r.Gw)
	networks := node.Network.Networks()
	within := func(networks []netip.Prefix) bool {
		return slices.ContainsFunc(networks, func(p netip.Prefix) bool { return p.Bits() <= dst.Bits() && p.Overlaps(dst) })
	}
	switch {
	case r.Protocol == kernel.Protocol, r.Protocol == unix.RTPROT_KERNEL:
		return false // The kernel's come and go with the addresses.
	case within(networks):
		// flannel's routes to its peers carry traffic until twill's take their place.
		isTunnel := link != layout.Bridge && layout.IsOverlay(link)
		toPeer := gateway == dst.Addr() || link == layout.IPIP
		return !isTunnel || !toPeer && !slices.Contains(networks, dst)
	case within(node.Network.ServiceNetworks()):
		// With kube-proxy, the node needs some route to the services.
		return !slices.Contains(node.Network.ServiceNetworks(), dst)
	default:
		// A network behind a pod or a peer, such as a VPN's, is the operator's doing.
		return dst.Bits() == 0 || !ipmath.Within(networks, gateway)
	}
}
