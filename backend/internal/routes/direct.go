package routes

import (
	"errors"
	"fmt"

	"github.com/vishvananda/netlink"

	"twill/backend"
	"twill/internal/linux/kernel"
	"twill/subnet"
)

// Direct returns the route to a peer that is on one of this node's links, and fails for any other.
func Direct(peer subnet.Block) (kernel.Route, error) {
	found, err := netlink.RouteGet(peer.PublicIP.AsSlice())
	switch {
	case err != nil:
		return kernel.Route{}, fmt.Errorf("find the way to the node: %w", err)
	case len(found) == 0:
		return kernel.Route{}, errors.New("no route leads to the node")
	case found[0].Gw != nil:
		return kernel.Route{}, fmt.Errorf("the node is behind the router %s; host-gw needs all nodes on one link, vxlan does not", found[0].Gw)
	}
	return kernel.Route{Link: found[0].LinkIndex, Gateway: peer.PublicIP}, nil
}

// DirectOr returns what routes to a peer through a tunnel, unless direct routing is on and reaches it.
func DirectOr(o backend.Options, tunnel func(subnet.Block) (kernel.Route, error)) func(subnet.Block) (kernel.Route, error) {
	return func(peer subnet.Block) (kernel.Route, error) {
		if o.Network.Backend.DirectRouting {
			if route, err := Direct(peer); err == nil {
				return route, nil
			}
		}
		return tunnel(peer)
	}
}
