package bridge

import (
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"twill/internal/linux/kernel"
	"twill/internal/node/layout"
)

// A pin is a forwarding entry that ties a pod's MAC to its port. Without it, a frame with that MAC from another port
// would draw the pod's traffic there. No rule can prevent that, since the bridge also learns from frames that it shows to none.

// Pin gives each of some veths a pin for the MAC that its far end has now, unless another port has that pin.
func Pin(veths []string) error {
	pins, err := listPins()
	if err != nil {
		return err
	}
	for _, name := range veths {
		// The plugin may be deleting it.
		if failure := pin(name, &pins); failure != nil && !errors.Is(failure, unix.ENODEV) {
			err = errors.Join(err, fmt.Errorf("tie the MAC of %s to its port: %w", name, failure))
		}
	}
	return err
}

func pin(veth string, pins *[]netlink.Neigh) error {
	port, err := kernel.FindLink(veth)
	if port == nil || port.Attrs().MasterIndex == 0 {
		return err
	}
	mac, err := farMAC(port)
	if mac == nil || slices.ContainsFunc(*pins, func(n netlink.Neigh) bool { return slices.Equal(n.HardwareAddr, mac) }) {
		return err
	}
	index := port.Attrs().Index
	now := netlink.Neigh{Family: unix.AF_BRIDGE, LinkIndex: index, HardwareAddr: mac, State: netlink.NUD_NOARP, Flags: netlink.NTF_MASTER | netlink.NTF_STICKY}
	err = errors.Join(unpin(*pins, func(port int) bool { return port == index }), netlink.NeighSet(&now))
	*pins = append(*pins, now)
	return err
}

// Unpin removes the pins of all ports.
func Unpin() error {
	pins, err := listPins()
	if err != nil {
		return err
	}
	return unpin(pins, func(int) bool { return true })
}

func unpin(pins []netlink.Neigh, of func(port int) bool) (err error) {
	for _, n := range pins {
		if !of(n.LinkIndex) || n.Flags&netlink.NTF_STICKY == 0 {
			continue
		}
		n.Flags = netlink.NTF_MASTER
		if failure := netlink.NeighDel(&n); !errors.Is(failure, unix.ENOENT) && !errors.Is(failure, unix.ENODEV) {
			err = errors.Join(err, failure)
		}
	}
	return err
}

// listPins also returns the entries for the node's own MACs, which no pod may take either.
func listPins() ([]netlink.Neigh, error) {
	bridge, err := kernel.FindLink(layout.Bridge)
	if bridge == nil {
		return nil, err
	}
	all, err := kernel.Dump(func() ([]netlink.Neigh, error) { return entriesOf(bridge) })
	if err != nil {
		return nil, fmt.Errorf("list the forwarding entries of %s: %w", layout.Bridge, err)
	}
	return slices.DeleteFunc(all, func(n netlink.Neigh) bool {
		return n.MasterIndex != bridge.Attrs().Index || n.Flags&netlink.NTF_STICKY == 0 && n.State&netlink.NUD_PERMANENT == 0
	}), nil
}

// entriesOf lists one bridge's. The library would list the tunnel's too, which has one for each node.
func entriesOf(bridge netlink.Link) (all []netlink.Neigh, _ error) {
	request := nl.NewNetlinkRequest(unix.RTM_GETNEIGH, unix.NLM_F_DUMP)
	request.AddData(nl.NewIfInfomsg(unix.AF_BRIDGE))
	request.AddData(nl.NewRtAttr(unix.IFLA_MASTER, nl.Uint32Attr(uint32(bridge.Attrs().Index))))
	messages, err := request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWNEIGH)
	for _, m := range messages {
		entry, err := netlink.NeighDeserialize(m)
		if err != nil {
			return nil, err
		}
		all = append(all, *entry)
	}
	return all, err
}

// farMAC reads a veth's other end in whichever namespace it is, which the library cannot. It returns nil for one that
// is not in another namespace, or whose namespace is ending.
func farMAC(veth netlink.Link) (net.HardwareAddr, error) {
	if veth.Attrs().NetNsID < 0 {
		return nil, nil
	}
	header := nl.NewIfInfomsg(unix.AF_UNSPEC)
	header.Index = int32(veth.Attrs().ParentIndex)
	request := nl.NewNetlinkRequest(unix.RTM_GETLINK, unix.NLM_F_ACK)
	request.AddData(header)
	request.AddData(nl.NewRtAttr(unix.IFLA_TARGET_NETNSID, nl.Uint32Attr(uint32(veth.Attrs().NetNsID))))
	messages, err := request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWLINK)
	if errors.Is(err, unix.EINVAL) {
		return nil, nil
	} else if len(messages) == 0 {
		return nil, err
	}
	return kernel.Nested(messages[0], unix.SizeofIfInfomsg, unix.IFLA_ADDRESS), nil
}
