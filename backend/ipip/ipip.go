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
	"twill/internal/diagnose/explain"
	"twill/internal/linux/kernel"
	"twill/internal/linux/peerroutes"
	"twill/internal/node/layout"
	"twill/subnet"
)

// overhead is the outer header.
const overhead = 20

// Backend implements backend.Backend.
type Backend struct {
	options backend.Options
	local   netip.Addr
	mtu     int
	routes  *peerroutes.Table
	// index is the device's, as of the last Sync, or 0 if that found none that is up.
	index int
}

// New checks the options and changes nothing.
func New(o backend.Options) (*Backend, error) {
	mtu, err := o.PodMTU(0)
	if err != nil {
		return nil, err
	}
	b := &Backend{options: o, local: o.Underlay[subnet.IPv4].Addr, mtu: mtu - overhead}
	b.routes = peerroutes.ForBackend(o, b)
	return b, nil
}

// MTU returns the size of the largest packet that fits the tunnel.
func (b *Backend) MTU() int { return b.mtu }

// Data returns nil: peers need only the node's address.
func (*Backend) Data(subnet.Family) json.RawMessage { return nil }

// Sync makes the kernel hold the device, and the routes to exactly these peers.
func (b *Backend) Sync(self subnet.Lease, peers []subnet.Block) error {
	b.index = 0
	witness := kernel.AskOnce(b.options.Witness)
	link, err := kernel.EnsureLink(layout.IPIP, b.fits, b.create, witness)
	if err != nil {
		return err
	}
	if b.index, err = kernel.KeepTunnel(link, b.mtu, []netip.Prefix{self.Key()}, witness); err != nil {
		return err
	}
	return b.routes.Sync(peers)
}

// Route implements backend.Router.
func (b *Backend) Route(peer subnet.Block) (backend.Route, error) {
	if route, ok := peerroutes.Shortcut(b.options, peer); ok {
		return route, nil
	}
	return peerroutes.Through(layout.IPIP, backend.Route{Link: b.index, Gateway: peer.PublicIP, OnLink: true})
}

func (b *Backend) fits(link netlink.Link) bool {
	have, ok := link.(*netlink.Iptun)
	return ok && kernel.Addr(have.Local) == b.local && !kernel.Addr(have.Remote).IsGlobalUnicast()
}

func (b *Backend) create() (netlink.Link, error) {
	attrs := netlink.NewLinkAttrs()
	attrs.Name = layout.IPIP
	link, err := kernel.AddLink(&netlink.Iptun{LinkAttrs: attrs, Local: b.local.AsSlice()}, "load the ipip module or use the vxlan backend")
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

// Explain tells a diagnosis how one family is carried to a peer.
func Explain(_ backend.Options, peer subnet.Lease, family subnet.Family) explain.Tunnel {
	block, _ := peer.Block(family)
	return explain.Tunnel{Gateway: block.PublicIP, IPProtocol: unix.IPPROTO_IPIP, To: netip.AddrPortFrom(block.PublicIP, 0)}
}
