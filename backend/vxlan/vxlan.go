// Package vxlan carries pod traffic in the kernel's VXLAN tunnels, as flannel does.
//
// A packet for a peer's subnet R is routed to R's first address on the tunnel device. A permanent
// neighbour entry gives that address the peer's MAC, and a forwarding entry gives that MAC the
// peer's public address. Nothing is learned or flooded. Each family has its own device.
package vxlan

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"

	"twill/backend"
	"twill/backend/internal/routes"
	"twill/internal/linux/kernel"
	"twill/internal/node/peerdata"
	"twill/internal/reconcile/repair"
	"twill/subnet"
)

// overhead is the UDP, VXLAN and inner Ethernet headers.
const overhead = 8 + 8 + 14

// Backend implements backend.Backend.
type Backend struct {
	config  subnet.BackendConfig
	mtu     int
	devices map[subnet.Family]*device
	routes  *routes.Table
}

// New checks the options and changes nothing.
func New(o backend.Options) (*Backend, error) {
	mtu, err := o.PodMTU(overhead)
	if err != nil {
		return nil, err
	}
	b := &Backend{config: o.Network.Backend, mtu: mtu, devices: map[subnet.Family]*device{}}
	b.routes = routes.New(o, routes.DirectOr(o, b.route))
	for family, uplink := range o.Underlay {
		previous, _ := o.Previous.Block(family)
		if b.devices[family], err = newDevice(b.config, uplink, mtu, previous, o); err != nil {
			return nil, err
		}
	}
	return b, nil
}

// MTU returns the size of the largest packet that fits the tunnel.
func (b *Backend) MTU() int { return b.mtu }

// Data returns the device's VNI and MAC. flanneld cuts this up as text, so the form is fixed.
func (b *Backend) Data(f subnet.Family) json.RawMessage {
	return fmt.Appendf(nil, `{"VNI":%d,"VtepMAC":"%s"}`, b.config.VNI, b.devices[f].want.HardwareAddr)
}

// Sync makes the kernel hold the devices and exactly these peers.
func (b *Backend) Sync(self subnet.Lease, peers []subnet.Block) error {
	for _, block := range self.Blocks {
		if err := b.devices[subnet.FamilyOf(block.Subnet.Addr())].ensure(block.Subnet); err != nil {
			return err
		}
	}
	var errs []error
	for family, d := range b.devices {
		have, err := d.readEntries()
		if err != nil {
			return err
		}
		want := desiredEntries(family, peers)
		d.witness.Saw(!maps.Equal(have.neighbours, want.neighbours) || !maps.Equal(have.forwarding, want.forwarding), repair.Neighbour, d.want.Name)
		errs = append(errs, d.change(have, want))
	}
	return routes.SomePeers(append(errs, b.routes.Sync(peers))...)
}

// Update replaces the peers in gone by those in come.
func (b *Backend) Update(gone, come []subnet.Block) error {
	var errs []error
	for family, d := range b.devices {
		errs = append(errs, d.change(desiredEntries(family, gone), desiredEntries(family, come)))
	}
	return routes.SomePeers(append(errs, b.routes.Update(gone, come))...)
}

// Run waits for the context to end, since the kernel does the forwarding.
func (*Backend) Run(ctx context.Context) error {
	<-ctx.Done()
	return nil
}

func (b *Backend) route(peer subnet.Block) (kernel.Route, error) {
	if _, err := peerdata.ParseMAC(peer.BackendData); err != nil {
		return kernel.Route{}, err
	}
	return kernel.Route{Link: b.devices[subnet.FamilyOf(peer.Subnet.Addr())].index, Gateway: peer.Subnet.Addr(), OnLink: true}, nil
}
