package vxlan

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/backend"
	"twill/internal/linux/kernel"
	"twill/internal/node/layout"
	"twill/internal/node/peerdata"
	"twill/internal/reconcile/repair"
	"twill/subnet"
)

// A device is the tunnel of one family.
type device struct {
	want netlink.Vxlan
	// index is the link's as of the last ensure, or 0 if that found none that is up.
	index int
}

// newDevice keeps the MAC that peers know: the existing device's, or else the last one published.
func newDevice(c subnet.BackendConfig, uplink backend.Uplink, mtu int, previous subnet.Block) (*device, error) {
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.MTU, attrs.HardwareAddr = layout.Tunnel(c, subnet.FamilyOf(uplink.Addr)), mtu, kernel.RandomMAC()
	link, err := kernel.FindLink(attrs.Name)
	if existing, ok := link.(*netlink.Vxlan); ok {
		attrs.HardwareAddr = existing.HardwareAddr
	} else if published, err := peerdata.ParseMAC(previous.BackendData); err == nil {
		attrs.HardwareAddr = published[:]
	}
	return &device{want: netlink.Vxlan{
		LinkAttrs: attrs, VxlanId: c.VNI, Port: int(c.Port), GBP: c.GBP, Learning: c.Learning,
		VtepDevIndex: uplink.Index, SrcAddr: uplink.Addr.AsSlice(),
	}}, err
}

// ensure makes the device exist, with the first address of the node's subnet.
func (d *device) ensure(own netip.Prefix, witness repair.Witness) error {
	d.index = 0
	link, err := kernel.EnsureLink(d.want.Name, d.fits, d.create, witness)
	if err != nil {
		return err
	}
	if !bytes.Equal(link.Attrs().HardwareAddr, d.want.HardwareAddr) && witness.Allows(repair.Device, d.want.Name) {
		if err := netlink.LinkSetHardwareAddr(link, d.want.HardwareAddr); err != nil {
			return fmt.Errorf("set the MAC of %s: %w", d.want.Name, err)
		}
	}
	d.index, err = kernel.KeepTunnel(link, d.want.MTU, []netip.Prefix{own}, witness)
	if errors.Is(err, unix.EADDRINUSE) {
		return fmt.Errorf("%w; something else listens on UDP port %d: stop it or change Backend.Port", err, d.want.Port)
	}
	return err
}

// fits reports whether a link has the settings that cannot be changed in place.
func (d *device) fits(link netlink.Link) bool {
	have, ok := link.(*netlink.Vxlan)
	return ok && have.VxlanId == d.want.VxlanId && have.Port == d.want.Port && have.GBP == d.want.GBP &&
		have.Learning == d.want.Learning && have.VtepDevIndex == d.want.VtepDevIndex && have.SrcAddr.Equal(d.want.SrcAddr)
}

func (d *device) create() (netlink.Link, error) {
	fresh := d.want // The library writes the index into what it is given.
	link, err := kernel.AddLink(&fresh, "load the vxlan module or use the host-gw backend")
	if errors.Is(err, unix.EEXIST) {
		err = fmt.Errorf("%w; another device has VNI %d on port %d: remove it or change Backend.VNI", err, d.want.VxlanId, d.want.Port)
	}
	return link, err
}
