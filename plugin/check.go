package plugin

import (
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/containernetworking/plugins/pkg/ns"
	"github.com/vishvananda/netlink"

	"twill/internal/linux/kernel"
	"twill/internal/node/layout"
	"twill/internal/node/pods"
)

// check compares the result of ADD with what is there. MAC and MTU are left out, since later
// plugins may have changed them. A runtime replaces a pod that fails it, so it needs neither the daemon nor the
// pod's record, without which the pod works all the same.
func check(args *skel.CmdArgs) error {
	c, err := parseConfig(args.StdinData)
	if err != nil {
		return err
	}
	if c.PrevResult == nil {
		return types.NewError(types.ErrInvalidNetworkConfig, "CHECK needs the result of ADD as prevResult", "")
	}
	result, err := current.NewResultFromResult(c.PrevResult)
	if err != nil {
		return fmt.Errorf("read prevResult: %w", err)
	}
	a, addrs := attachment(args), ownAddresses(args.IfName, result)
	if veth, err := kernel.FindLink(a.Veth()); veth == nil && err == nil {
		return types.NewError(types.ErrUnknownContainer, "the pod's link "+a.Veth()+" is missing", "")
	}
	if err := withBook(c.paths(), func(b *pods.Book) error { return checkNodeSide(b, a, addrs) }); err != nil {
		return err
	}
	netns, err := openPodNamespace(args.Netns)
	if err != nil {
		return err
	}
	defer netns.Close()
	return netns.Do(func(ns.NetNS) error { return checkPodSide(args.IfName, addrs, result.Routes) })
}

// ownAddresses returns those that a result gives to one interface.
func ownAddresses(ifName string, result *current.Result) []*current.IPConfig {
	return slices.DeleteFunc(slices.Clone(result.IPs), func(ip *current.IPConfig) bool {
		i := ip.Interface
		return i == nil || *i < 0 || *i >= len(result.Interfaces) || result.Interfaces[*i].Name != ifName
	})
}

func checkNodeSide(b *pods.Book, a pods.Attachment, addrs []*current.IPConfig) error {
	for _, ip := range addrs {
		if addr := kernel.Addr(ip.Address.IP); !b.Holds(a, addr) {
			return fmt.Errorf("%s is no longer reserved for the pod", addr)
		}
	}
	bridge, err := linkUp(layout.Bridge)
	if err != nil {
		return err
	}
	veth, err := linkUp(a.Veth())
	if err == nil && veth.Attrs().MasterIndex != bridge.Attrs().Index {
		return fmt.Errorf("%s is not attached to %s", a.Veth(), layout.Bridge)
	}
	return err
}

func checkPodSide(ifName string, wantAddrs []*current.IPConfig, wantRoutes []*types.Route) error {
	link, err := linkUp(ifName)
	if err != nil {
		return err
	}
	addrs, err := kernel.Addresses(link)
	if err != nil {
		return err
	}
	var gateways []netip.Addr
	for _, ip := range wantAddrs {
		if want := kernel.Prefix(&ip.Address); !slices.Contains(addrs, want) {
			return fmt.Errorf("the pod's %s lacks the address %s", ifName, want)
		}
		gateways = append(gateways, kernel.Addr(ip.Gateway))
	}
	routes, err := kernel.Dump(func() ([]netlink.Route, error) { return netlink.RouteList(nil, netlink.FAMILY_ALL) })
	if err != nil {
		return fmt.Errorf("list the pod's routes: %w", err)
	}
	for _, r := range wantRoutes {
		want := kernel.Prefix(&r.Dst)
		if slices.Contains(gateways, kernel.Addr(r.GW)) && !slices.ContainsFunc(routes, func(r netlink.Route) bool { return kernel.Prefix(r.Dst) == want }) {
			return fmt.Errorf("the pod lacks its route to %s", want)
		}
	}
	return nil
}

func linkUp(name string) (netlink.Link, error) {
	link, err := kernel.FindLink(name)
	switch {
	case err != nil:
		return nil, err
	case link == nil:
		return nil, fmt.Errorf("%s is missing", name)
	case link.Attrs().Flags&net.FlagUp == 0:
		return nil, fmt.Errorf("%s is down", name)
	}
	return link, nil
}
