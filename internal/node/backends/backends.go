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
	"twill/internal/diagnose/explain"
	"twill/subnet"
)

var all = map[subnet.BackendType]struct {
	create func(backend.Options) (backend.Backend, error)
	// explain is nil for a backend without a tunnel.
	explain func(backend.Options, subnet.Lease, subnet.Family) explain.Tunnel
}{
	subnet.VXLAN:     {creator(vxlan.New), vxlan.Explain},
	subnet.HostGW:    {creator(hostgw.New), nil},
	subnet.UDP:       {creator(udp.New), udp.Explain},
	subnet.WireGuard: {creator(wireguard.New), wireguard.Explain},
	subnet.IPIP:      {creator(ipip.New), ipip.Explain},
}

type routingBackend interface {
	backend.Backend
	backend.Router
}

func creator[B routingBackend](create func(backend.Options) (B, error)) func(backend.Options) (backend.Backend, error) {
	return func(o backend.Options) (backend.Backend, error) { return create(o) }
}

// New returns the backend that the network config names, and changes nothing. Each is also a backend.Router.
func New(o backend.Options) (backend.Backend, error) {
	entry, ok := all[o.Network.Backend.Type]
	if !ok {
		return nil, fmt.Errorf("there is no backend %q", o.Network.Backend.Type)
	}
	return entry.create(o)
}

// Explain says how that backend carries one family to a peer, or returns the zero Tunnel if it has none. It needs
// only the options' network and underlay.
func Explain(o backend.Options, peer subnet.Lease, family subnet.Family) explain.Tunnel {
	if ask := all[o.Network.Backend.Type].explain; ask != nil {
		return ask(o, peer, family)
	}
	return explain.Tunnel{}
}
