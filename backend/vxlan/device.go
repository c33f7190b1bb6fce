package vxlan

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/backend"
	"twill/internal/ipmath"
	"twill/internal/linux/kernel"
	"twill/internal/node/layout"
	"twill/internal/node/peerdata"
	"twill/internal/reconcile/repair"
	"twill/subnet"
)

// A device is the tunnel of one family.
type device struct {
	want    netlink.Vxlan
	witness repair.Witness
	// index is the link's, as of the last ensure.
	index int
}

// newDevice keeps the MAC that peers know: the existing device's, or else the last one published.
func newDevice(c subnet.BackendConfig, uplink backend.Uplink, mtu int, previous subnet.Block, o backend.Options) (*device, error) {
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.MTU, attrs.HardwareAddr = layout.Tunnel(c, subnet.FamilyOf(uplink.Addr)), mtu, kernel.RandomMAC()
	link, err := kernel.FindLink(attrs.Name)
	if existing, ok := link.(*netlink.Vxlan); ok {
		attrs.HardwareAddr = existing.HardwareAddr
	} else if published, err := peerdata.ParseMAC(previous.BackendData); err == nil {
		attrs.HardwareAddr = published[:]
	}
	return &device{witness: o.Witness, want: netlink.Vxlan{
		LinkAttrs: attrs, VxlanId: c.VNI, Port: int(c.Port), GBP: c.GBP, Learning: c.Learning,
		VtepDevIndex: uplink.Index, SrcAddr: uplink.Addr.AsSlice(),
	}}, err
}

// ensure makes the device exist, with the first address of the node's subnet.
func (d *device) ensure(own netip.Prefix) error {
	link, err := kernel.FindLink(d.want.Name)
	if err != nil {
		return err
	}
	if !d.fits(link) {
		if link, err = d.recreate(); err != nil {
			return err
		}
	}
	d.index = link.Attrs().Index
	if !bytes.Equal(link.Attrs().HardwareAddr, d.want.HardwareAddr) {
		d.witness.Saw(true, repair.Device, d.want.Name)
		if err := netlink.LinkSetHardwareAddr(link, d.want.HardwareAddr); err != nil {
			return fmt.Errorf("set the MAC of %s: %w", d.want.Name, err)
		}
	}
	if err := kernel.Raise(link, d.want.MTU, d.witness); errors.Is(err, unix.EADDRINUSE) {
		return fmt.Errorf("%w; something else listens on UDP port %d: stop it or change Backend.Port", err, d.want.Port)
	} else if err != nil {
		return err
	}
	return kernel.SyncAddresses(link, []netip.Prefix{ipmath.Host(own.Addr())}, d.witness)
}

// fits reports whether a link has the settings that cannot be changed in place.
func (d *device) fits(link netlink.Link) bool {
	have, ok := link.(*netlink.Vxlan)
	return ok && have.VxlanId == d.want.VxlanId && have.Port == d.want.Port && have.GBP == d.want.GBP &&
		have.Learning == d.want.Learning && have.VtepDevIndex == d.want.VtepDevIndex && have.SrcAddr.Equal(d.want.SrcAddr)
}

func (d *device) recreate() (netlink.Link, error) {
	if err := kernel.DeleteLink(d.want.Name); err != nil {
		return nil, err
	}
	fresh := d.want // The library writes the index into what it is given.
	link, err := kernel.AddLink(&fresh, "load the vxlan module or use the host-gw backend")
	if errors.Is(err, unix.EEXIST) {
		err = fmt.Errorf("%w; another device has VNI %d on port %d: remove it or change Backend.VNI", err, d.want.VxlanId, d.want.Port)
	}
	return link, err
}
