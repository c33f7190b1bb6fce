// Package hostgw routes pod traffic straight to the other nodes, which must all be on one link.
package hostgw

import (
	"context"
	"encoding/json"
	"fmt"

	"twill/backend"
	"twill/internal/linux/peerroutes"
	"twill/subnet"
)

// Backend implements backend.Backend.
type Backend struct {
	options backend.Options
	mtu     int
	routes  *peerroutes.Table
}

// New checks the options and changes nothing.
func New(o backend.Options) (*Backend, error) {
	for _, uplink := range o.Underlay {
		if uplink.PublicIP != uplink.Addr {
			return nil, fmt.Errorf("host-gw cannot cross NAT, and the public address %s is not that of %s (%s); use the vxlan backend",
				uplink.PublicIP, uplink.Name, uplink.Addr)
		}
	}
	mtu, err := o.PodMTU(0)
	if err != nil {
		return nil, err
	}
	b := &Backend{options: o, mtu: mtu}
	b.routes = peerroutes.ForBackend(o, b)
	return b, nil
}

// MTU returns the uplink's.
func (b *Backend) MTU() int { return b.mtu }

// Data returns nil: peers need only the node's address.
func (*Backend) Data(subnet.Family) json.RawMessage { return nil }

// Sync makes the kernel hold the routes to exactly these peers.
func (b *Backend) Sync(_ subnet.Lease, peers []subnet.Block) error { return b.routes.Sync(peers) }

// Update replaces the peers in gone by those in come.
func (b *Backend) Update(gone, come []subnet.Block) error { return b.routes.Update(gone, come) }

// Route implements backend.Router.
func (b *Backend) Route(peer subnet.Block) (backend.Route, error) {
	return peerroutes.Direct(b.options, peer)
}

// Run waits for the context to end, since the kernel does the forwarding.
func (*Backend) Run(ctx context.Context) error {
	<-ctx.Done()
	return nil
}
