package peerroutes

import (
	"errors"
	"fmt"

	"github.com/vishvananda/netlink"

	"twill/backend"
	"twill/subnet"
)

// Direct returns the route to a peer that is on one of this node's links, and fails for any other.
func Direct(o backend.Options, peer subnet.Block) (backend.Route, error) {
	found, err := netlink.RouteGet(peer.PublicIP.AsSlice())
	switch {
	case err != nil:
		return backend.Route{}, fmt.Errorf("find the way to the node: %w", err)
	case len(found) == 0:
		return backend.Route{}, errors.New("no route leads to the node")
	case found[0].Gw != nil:
		return backend.Route{}, fmt.Errorf(
			"the node is behind the router %s; host-gw needs all nodes on one link, vxlan does not", found[0].Gw)
	}
	route := backend.Route{Link: found[0].LinkIndex, Gateway: peer.PublicIP}
	// Without a tunnel, nothing else tells pods that were started before the path's MTU was set.
	if mtu := o.Network.Backend.MTU; mtu < o.Underlay[subnet.FamilyOf(peer.PublicIP)].MTU {
		route.MTU = mtu
	}
	return route, nil
}

// Shortcut returns the direct route to a peer, if direct routing is on and reaches it.
func Shortcut(o backend.Options, peer subnet.Block) (backend.Route, bool) {
	if !o.Network.Backend.DirectRouting {
		return backend.Route{}, false
	}
	route, err := Direct(o, peer)
	return route, err == nil
}

// Through returns a route by way of a tunnel device. Its link is 0 while the device is missing or down.
func Through(device string, route backend.Route) (backend.Route, error) {
	if route.Link == 0 {
		return backend.Route{}, errors.New(device + " does not work")
	}
	return route, nil
}
