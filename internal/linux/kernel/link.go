package kernel

import (
	"crypto/rand"
	"errors"
	"fmt"
	"net"

	"twill/internal/reconcile/repair"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// FindLink returns the link with a name, or nil if there is none.
func FindLink(name string) (netlink.Link, error) {
	link, err := netlink.LinkByName(name)
	if errors.As(err, new(netlink.LinkNotFoundError)) {
		return nil, nil
	}
	if err != nil {
		return nil, fmt.Errorf("look up %s: %w", name, err)
	}
	return link, nil
}

// Links lists every link.
func Links() ([]netlink.Link, error) {
	links, err := Dump(netlink.LinkList)
	if err != nil {
		return nil, fmt.Errorf("list links: %w", err)
	}
	return links, nil
}

// AddLink creates a link and returns it as the kernel has it. The remedy ends the error of a
// kernel that lacks the link's type.
func AddLink(link netlink.Link, remedy string) (netlink.Link, error) {
	name := link.Attrs().Name
	switch err := netlink.LinkAdd(link); {
	case errors.Is(err, unix.EOPNOTSUPP):
		return nil, fmt.Errorf("create %s device %s: %w; %s", link.Type(), name, err, remedy)
	case err != nil:
		return nil, fmt.Errorf("create %s device %s: %w", link.Type(), name, err)
	}
	return netlink.LinkByName(name)
}

// DeleteLink removes the link with a name. One that is already gone is no error.
func DeleteLink(name string) error {
	link, err := FindLink(name)
	if link == nil {
		return err
	}
	if err := netlink.LinkDel(link); err != nil && !errors.Is(err, unix.ENODEV) {
		return fmt.Errorf("delete %s: %w", name, err)
	}
	return nil
}

// Raise gives a link of ours its MTU and sets it up, writing only what differs.
func Raise(link netlink.Link, mtu int, witness repair.Witness) error {
	attrs := link.Attrs()
	witness.Saw(attrs.MTU != mtu || attrs.Flags&net.FlagUp == 0 || attrs.MasterIndex != 0, repair.Device, attrs.Name)
	if attrs.MasterIndex != 0 {
		if err := netlink.LinkSetNoMaster(link); err != nil {
			return fmt.Errorf("take %s out of another device: %w", attrs.Name, err)
		}
	}
	if attrs.MTU != mtu {
		if err := netlink.LinkSetMTU(link, mtu); err != nil {
			return fmt.Errorf("set the MTU of %s to %d: %w", attrs.Name, mtu, err)
		}
	}
	if attrs.Flags&net.FlagUp != 0 {
		return nil
	}
	// Pods and peers must not advertise routes to the node. And while its link-local address is
	// being checked for duplicates, a link cannot look for the neighbours that it forwards to.
	for _, setting := range []string{"accept_ra", "accept_dad"} {
		_, _ = Sysctl("net/ipv6/conf/" + attrs.Name + "/" + setting).Set(0) // The kernel may lack IPv6.
	}
	if err := netlink.LinkSetUp(link); err != nil {
		return fmt.Errorf("set %s up: %w", attrs.Name, err)
	}
	return nil
}

// RandomMAC returns a locally administered unicast address. A link that is created with its own
// address keeps it: neither udev nor a bridge's ports replace it.
func RandomMAC() net.HardwareAddr {
	mac := make(net.HardwareAddr, 6)
	_, _ = rand.Read(mac) // It never fails.
	mac[0] = mac[0]&^1 | 2
	return mac
}
