package vxlan

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/internal/linux/kernel"
	"twill/internal/node/peerdata"
	"twill/internal/reconcile/plan"
	"twill/internal/reconcile/repair"
	"twill/subnet"
)

type mac = peerdata.MAC

// entries is a device's permanent neighbour and forwarding entries.
type entries struct {
	neighbours map[netip.Addr]mac
	forwarding map[mac]netip.Addr
}

// desiredEntries leaves out the peers without a MAC, which the routes report.
func desiredEntries(family subnet.Family, peers []subnet.Block) entries {
	e := entries{map[netip.Addr]mac{}, map[mac]netip.Addr{}}
	for _, peer := range peers {
		if subnet.FamilyOf(peer.Subnet.Addr()) != family {
			continue
		}
		if m, err := peerdata.ParseMAC(peer.BackendData); err == nil {
			e.neighbours[peer.Subnet.Addr()], e.forwarding[m] = m, peer.PublicIP
		}
	}
	return e
}

func (d *device) readEntries() (entries, error) {
	e := entries{map[netip.Addr]mac{}, map[mac]netip.Addr{}}
	for _, family := range []int{netlink.FAMILY_ALL, unix.AF_BRIDGE} {
		list, err := kernel.Dump(func() ([]netlink.Neigh, error) { return netlink.NeighList(d.index, family) })
		if err != nil {
			return e, fmt.Errorf("list the entries of %s: %w", d.want.Name, err)
		}
		for _, n := range list {
			switch {
			case n.State&netlink.NUD_PERMANENT == 0 || len(n.HardwareAddr) != len(mac{}) || n.IP == nil:
			case n.Family == unix.AF_BRIDGE:
				e.forwarding[mac(n.HardwareAddr)] = kernel.Addr(n.IP)
			default:
				e.neighbours[kernel.Addr(n.IP)] = mac(n.HardwareAddr)
			}
		}
	}
	return e, nil
}

// with returns the entries, with others added or in their place.
func (e entries) with(others entries) entries {
	both := entries{maps.Clone(e.neighbours), maps.Clone(e.forwarding)}
	maps.Copy(both.neighbours, others.neighbours)
	maps.Copy(both.forwarding, others.forwarding)
	return both
}

// change turns one set of entries into another. A MAC can be forwarded to before a neighbour
// names it, and until none does.
func (d *device) change(have, want entries, witness repair.Witness) error {
	neighbours, forwarding := plan.Diff(have.neighbours, want.neighbours), plan.Diff(have.forwarding, want.forwarding)
	write := func(call func(*netlink.Neigh) error, family, flags int, addr netip.Addr, m mac) error {
		key := addr.String()
		if family == unix.AF_BRIDGE {
			key = net.HardwareAddr(m[:]).String()
		}
		if !witness.Allows(repair.Neighbour, key+" on "+d.want.Name) {
			return nil
		}
		err := call(&netlink.Neigh{
			LinkIndex: d.index, Family: family, Flags: flags, State: netlink.NUD_PERMANENT, IP: addr.AsSlice(), HardwareAddr: m[:],
		})
		if err != nil && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("write the entry for %s on %s: %w", addr, d.want.Name, err)
		}
		return nil
	}
	return errors.Join(
		plan.Each(forwarding.Put, func(m mac, a netip.Addr) error {
			return write(netlink.NeighSet, unix.AF_BRIDGE, netlink.NTF_SELF, a, m)
		}),
		plan.Each(neighbours.Put, func(a netip.Addr, m mac) error { return write(netlink.NeighSet, 0, 0, a, m) }),
		plan.Each(neighbours.Delete, func(a netip.Addr, m mac) error { return write(netlink.NeighDel, 0, 0, a, m) }),
		plan.Each(forwarding.Delete, func(m mac, a netip.Addr) error {
			return write(netlink.NeighDel, unix.AF_BRIDGE, netlink.NTF_SELF, a, m)
		}),
	)
}
