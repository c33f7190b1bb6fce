// Package ipip carries IPv4 pod traffic in the kernel's IP-in-IP tunnel, as flannel does. The device has no
// remote address: each route's gateway is the address that its packets are sent to.
package ipip

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/backend"
	"twill/backend/internal/routes"
	"twill/internal/ipmath"
	"twill/internal/linux/kernel"
	"twill/internal/node/layout"
	"twill/internal/reconcile/repair"
	"twill/subnet"
)

// overhead is the outer header.
const overhead = 20

// Backend implements backend.Backend.
type Backend struct {
	local   netip.Addr
	mtu     int
	witness repair.Witness
	routes  *routes.Table
	// index is the device's, as of the last Sync.
	index int
}

// New checks the options and changes nothing.
func New(o backend.Options) (*Backend, error) {
	mtu, err := o.PodMTU(0)
	if err != nil {
		return nil, err
	}
	b := &Backend{local: o.Underlay[subnet.IPv4].Addr, mtu: mtu - overhead, witness: o.Witness}
	b.routes = routes.New(o, routes.DirectOr(o, func(peer subnet.Block) (kernel.Route, error) {
		return kernel.Route{Link: b.index, Gateway: peer.PublicIP, OnLink: true}, nil
	}))
	return b, nil
}

// MTU returns the size of the largest packet that fits the tunnel.
func (b *Backend) MTU() int { return b.mtu }

// Data returns nil: peers need only the node's address.
func (*Backend) Data(subnet.Family) json.RawMessage { return nil }

// Sync makes the kernel hold the device, and the routes to exactly these peers.
func (b *Backend) Sync(self subnet.Lease, peers []subnet.Block) error {
	link, err := b.ensureDevice()
	if err != nil {
		return err
	}
	b.index = link.Attrs().Index
	if err := kernel.Raise(link, b.mtu, b.witness); err != nil {
		return err
	}
	if err := kernel.SyncAddresses(link, []netip.Prefix{ipmath.Host(self.Key().Addr())}, b.witness); err != nil {
		return err
	}
	return b.routes.Sync(peers)
}

func (b *Backend) ensureDevice() (netlink.Link, error) {
	link, err := kernel.FindLink(layout.IPIP)
	if have, ok := link.(*netlink.Iptun); err != nil || ok && kernel.Addr(have.Local) == b.local && !kernel.Addr(have.Remote).IsGlobalUnicast() {
		return link, err
	}
	if err := kernel.DeleteLink(layout.IPIP); err != nil {
		return nil, err
	}
	attrs := netlink.NewLinkAttrs()
	attrs.Name = layout.IPIP
	link, err = kernel.AddLink(&netlink.Iptun{LinkAttrs: attrs, Local: b.local.AsSlice()}, "load the ipip module or use the vxlan backend")
	if errors.Is(err, unix.EEXIST) {
		err = fmt.Errorf("%w; another ipip device has the local address %s and no remote one: remove it", err, b.local)
	}
	return link, err
}

// Update replaces the peers in gone by those in come.
func (b *Backend) Update(gone, come []subnet.Block) error { return b.routes.Update(gone, come) }

// Run waits for the context to end, since the kernel does the forwarding.
func (*Backend) Run(ctx context.Context) error {
	<-ctx.Done()
	return nil
}
