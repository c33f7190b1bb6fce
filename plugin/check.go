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
// plugins may have changed them.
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
	record, err := pods.Load(c.paths(), attachment(args))
	if err != nil {
		return types.NewError(types.ErrUnknownContainer, "no record of the pod: "+err.Error(), "")
	}
	if err := withBook(c.paths(), func(b *pods.Book) error { return checkNodeSide(b, record) }); err != nil {
		return err
	}
	netns, err := openPodNamespace(args.Netns)
	if err != nil {
		return err
	}
	defer netns.Close()
	if err := netns.Do(func(ns.NetNS) error { return checkPodSide(args.IfName, result) }); err != nil {
		return err
	}
	if _, err := askNetwork(c.paths(), restartWait); err != nil {
		return types.NewError(types.ErrTryAgainLater, "twill is not ready: "+err.Error(), "")
	}
	return nil
}

func checkNodeSide(b *pods.Book, r pods.Record) error {
	for _, addr := range r.Addrs {
		if !b.Holds(r.Attachment, addr) {
			return fmt.Errorf("%s is no longer reserved for the pod", addr)
		}
	}
	bridge, err := linkUp(layout.Bridge)
	if err != nil {
		return err
	}
	veth, err := linkUp(r.Veth())
	if err == nil && veth.Attrs().MasterIndex != bridge.Attrs().Index {
		return fmt.Errorf("%s is not attached to %s", r.Veth(), layout.Bridge)
	}
	return err
}

func checkPodSide(ifName string, result *current.Result) error {
	link, err := linkUp(ifName)
	if err != nil {
		return err
	}
	addrs, err := kernel.Addresses(link)
	if err != nil {
		return err
	}
	var gateways []netip.Addr
	for _, ip := range result.IPs {
		if ip.Interface == nil || *ip.Interface < 0 || *ip.Interface >= len(result.Interfaces) || result.Interfaces[*ip.Interface].Name != ifName {
			continue
		}
		if want := kernel.Prefix(&ip.Address); !slices.Contains(addrs, want) {
			return fmt.Errorf("the pod's %s lacks the address %s", ifName, want)
		}
		gateways = append(gateways, kernel.Addr(ip.Gateway))
	}
	routes, err := kernel.Dump(func() ([]netlink.Route, error) { return netlink.RouteList(nil, netlink.FAMILY_ALL) })
	if err != nil {
		return fmt.Errorf("list the pod's routes: %w", err)
	}
	for _, r := range result.Routes {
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
