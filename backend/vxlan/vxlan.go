// Package vxlan carries pod traffic in the kernel's VXLAN tunnels, as flannel does.
//
// A packet for a peer's subnet R is routed to R's first address on the tunnel device. A permanent
// neighbour entry gives that address the peer's MAC, and a forwarding entry gives that MAC the
// peer's public address. Nothing is learned or flooded. Each family has its own device.
package vxlan

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"twill/backend"
	"twill/internal/linux/kernel"
	"twill/internal/linux/peerroutes"
	"twill/internal/node/peerdata"
	"twill/internal/reconcile/repair"
	"twill/subnet"
)

// overhead is the UDP, VXLAN and inner Ethernet headers.
const overhead = 8 + 8 + 14

// Backend implements backend.Backend.
type Backend struct {
	options backend.Options
	mtu     int
	devices map[subnet.Family]*device
	routes  *peerroutes.Table
}

// New checks the options and changes nothing.
func New(o backend.Options) (*Backend, error) {
	mtu, err := o.PodMTU(overhead)
	if err != nil {
		return nil, err
	}
	b := &Backend{options: o, mtu: mtu, devices: map[subnet.Family]*device{}}
	b.routes = peerroutes.ForBackend(o, b)
	for family, uplink := range o.Underlay {
		previous, _ := o.Previous.Block(family)
		if b.devices[family], err = newDevice(o.Network.Backend, uplink, mtu, previous); err != nil {
			return nil, err
		}
	}
	return b, nil
}

// MTU returns the size of the largest packet that fits the tunnel.
func (b *Backend) MTU() int { return b.mtu }

// Data returns the device's VNI and MAC. flanneld cuts this up as text, so the form is fixed.
func (b *Backend) Data(f subnet.Family) json.RawMessage {
	return fmt.Appendf(nil, `{"VNI":%d,"VtepMAC":"%s"}`, b.devices[f].want.VxlanId, b.devices[f].want.HardwareAddr)
}

// Sync makes the kernel hold the devices and exactly these peers.
func (b *Backend) Sync(self subnet.Lease, peers []subnet.Block) error {
	var held error
	var errs []error
	witness := kernel.AskOnce(b.options.Witness)
	for _, block := range self.Blocks {
		family := subnet.FamilyOf(block.Subnet.Addr())
		d := b.devices[family]
		if err := d.ensure(block.Subnet, witness); errors.Is(err, repair.ErrHeld) {
			held = errors.Join(held, err)
			continue
		} else if err != nil {
			return err
		}
		have, err := d.readEntries()
		if err != nil {
			return err
		}
		want := desiredEntries(family, peers)
		if !b.options.MayPrune() {
			want = have.with(want)
		}
		errs = append(errs, d.change(have, want, witness))
	}
	errs = append(errs, b.routes.Sync(peers))
	return cmp.Or(held, peerroutes.SomePeers(errs...))
}

// Update replaces the peers in gone by those in come.
func (b *Backend) Update(gone, come []subnet.Block) error {
	var errs []error
	for family, d := range b.devices {
		// The Sync that brings a device back gives it all its entries.
		if d.index != 0 {
			errs = append(errs, d.change(desiredEntries(family, gone), desiredEntries(family, come), nil))
		}
	}
	return peerroutes.SomePeers(append(errs, b.routes.Update(gone, come))...)
}

// Run waits for the context to end, since the kernel does the forwarding.
func (*Backend) Run(ctx context.Context) error {
	<-ctx.Done()
	return nil
}

// Route implements backend.Router.
func (b *Backend) Route(peer subnet.Block) (backend.Route, error) {
	if route, ok := peerroutes.Shortcut(b.options, peer); ok {
		return route, nil
	}
	if _, err := peerdata.ParseMAC(peer.BackendData); err != nil {
		return backend.Route{}, err
	}
	d := b.devices[subnet.FamilyOf(peer.Subnet.Addr())]
	return peerroutes.Through(d.want.Name, backend.Route{Link: d.index, Gateway: peer.Subnet.Addr(), OnLink: true})
}
