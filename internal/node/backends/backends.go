// Package backends is the one list of the backends, by type.
package backends

import (
	"fmt"

	"twill/backend"
	"twill/backend/hostgw"
	"twill/backend/ipip"
	"twill/backend/udp"
	"twill/backend/vxlan"
	"twill/backend/wireguard"
	"twill/subnet"
)

// New returns the backend that the network config names, and changes nothing. Each is also a backend.Router.
func New(o backend.Options) (backend.Backend, error) {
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
