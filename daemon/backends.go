package daemon

import (
	"errors"
	"fmt"
	"slices"

	"twill/backend"
	"twill/backend/hostgw"
	"twill/backend/ipip"
	"twill/backend/udp"
	"twill/backend/vxlan"
	"twill/backend/wireguard"
	"twill/internal/linux/kernel"
	"twill/internal/node/layout"
	"twill/subnet"
)

func newBackend(o backend.Options) (backend.Backend, error) {
	switch o.Network.Backend.Type {
	case subnet.VXLAN:
		return vxlan.New(o)
	case subnet.HostGW:
		return hostgw.New(o)
	case subnet.UDP:
		return udp.New(o)
	case subnet.WireGuard:
		return wireguard.New(o)
	case subnet.IPIP:
		return ipip.New(o)
	}
	return nil, fmt.Errorf("there is no backend %q", o.Network.Backend.Type)
}

// removeTunnels deletes the devices that the node had and a network no longer needs.
func removeTunnels(had []string, network subnet.Config) error {
	var errs []error
	for _, name := range had {
		if !slices.Contains(layout.Tunnels(network), name) {
			errs = append(errs, kernel.DeleteLink(name))
		}
	}
	return errors.Join(errs...)
}
