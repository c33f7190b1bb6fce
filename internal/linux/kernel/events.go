package kernel

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"twill/internal/node/layout"
)

// A Subject is what an Event is about.
type Subject uint8

// The subjects.
const (
	// Anything stands for events that were lost, or could not be read.
	Anything Subject = iota
	// Node is a link other than a pod's, an address, or a policy rule.
	Node
	// PodLink is a pod's link. It is also the queueing discipline of one, or of one of twill's devices.
	PodLink
	OneRoute
	// Entry is a neighbour or a forwarding entry of one of twill's VXLAN devices.
	Entry
)

// An Event is a change in the kernel, whoever made it.
type Event struct {
	Subject Subject
	Deleted bool
	// Link is the name of the link, in an event of a link or a queueing discipline. For a pod's link it is the name
	// of the pod's record, which a link that flannel made has as an alternative one.
	Link string
	// Dst is a route's, or an entry's address.
	Dst netip.Prefix
	// Ours says that a route has our protocol number, and Replaced that it took another's place.
	Ours, Replaced bool
	// OwnLink says that a route leads to the bridge, to one of its ports, or to a tunnel.
	OwnLink bool
	// MAC is set for an entry that is permanent.
	MAC net.HardwareAddr
}

// podPause lets the dozen events of a new pod gather. The plugin would otherwise pay for a wake-up with each,
// as it would if Go's poller had the socket.
const podPause = 5 * time.Millisecond

// Watch tells of each event until the context ends. It first tells of Anything, since what came before
// it listened was lost.
func Watch(ctx context.Context, tell func(Event)) error {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return fmt.Errorf("watch the kernel: %w", err)
	}
	defer func() { _ = unix.Close(fd) }()
	const groups = unix.RTMGRP_LINK | unix.RTMGRP_NEIGH | unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR |
		unix.RTMGRP_IPV4_ROUTE | unix.RTMGRP_IPV6_ROUTE | unix.RTMGRP_TC | unix.RTMGRP_IPV4_RULE |
		1<<(unix.RTNLGRP_IPV6_RULE-1)
	if err := unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: groups}); err != nil {
		return fmt.Errorf("watch the kernel: %w", err)
	}
	alarm, release, err := Alarm(ctx)
	if err != nil {
		return fmt.Errorf("watch the kernel: %w", err)
	}
	defer release()
	links, amongPods := linkTable{}, false
	waits := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}, {Fd: int32(alarm), Events: unix.POLLIN}}
	for buffer, lost := make([]byte, 1<<16), true; ; {
		if lost {
			if err := links.load(); err != nil {
				return fmt.Errorf("watch the kernel: %w", err)
			}
			tell(Event{Subject: Anything})
			lost = false
		}
		n, err := unix.Read(fd, buffer)
		switch {
		case ctx.Err() != nil:
			return nil
		case errors.Is(err, unix.EAGAIN):
			if amongPods {
				time.Sleep(podPause)
			}
			amongPods = false
			_, _ = unix.Poll(waits, -1) // The read tells of a failure.
			continue
		case err != nil && !errors.Is(err, unix.ENOBUFS):
			return fmt.Errorf("watch the kernel: %w", err)
		}
		messages, unreadable := syscall.ParseNetlinkMessage(buffer[:max(n, 0)])
		lost = err != nil || unreadable != nil
		for _, m := range messages {
			if e, matters := parseEvent(m, links); matters {
				amongPods = e.Subject == PodLink
				tell(e)
			}
		}
	}
}

// parseEvent also keeps the table of links up to date.
func parseEvent(m syscall.NetlinkMessage, links linkTable) (e Event, matters bool) {
	// A route's header and a neighbour's are of one size.
	if len(m.Data) < unix.SizeofRtMsg {
		return Event{Subject: Node}, true
	}
	switch kind := m.Header.Type; kind {
	case unix.RTM_NEWLINK, unix.RTM_DELLINK:
		return parseLinkEvent(m, links)
	case unix.RTM_NEWADDR:
		links.learnAddress(m.Data)
	case unix.RTM_NEWQDISC, unix.RTM_DELQDISC:
		link := links[indexIn(m.Data)]
		return Event{Subject: PodLink, Link: cmp.Or(link.recordName, link.name)}, link.isPod() || layout.IsOverlay(link.name)
	case unix.RTM_NEWTCLASS, unix.RTM_DELTCLASS, unix.RTM_NEWTFILTER, unix.RTM_DELTFILTER,
		unix.RTM_NEWACTION, unix.RTM_DELACTION, unix.RTM_NEWCHAIN, unix.RTM_DELCHAIN:
		return e, false
	case unix.RTM_NEWROUTE, unix.RTM_DELROUTE:
		const lengthOffset, protocolOffset = 1, 5
		values := attributes(m.Data, unix.SizeofRtMsg)
		dst := Addr(values[unix.RTA_DST])
		var link knownLink
		if index := values[unix.RTA_OIF]; len(index) == 4 {
			link = links[int(binary.NativeEndian.Uint32(index))]
		}
		return Event{
			Subject:  OneRoute,
			Deleted:  kind == unix.RTM_DELROUTE,
			Dst:      netip.PrefixFrom(dst, int(m.Data[lengthOffset])),
			Ours:     m.Data[protocolOffset] == Protocol,
			Replaced: m.Header.Flags&unix.NLM_F_REPLACE != 0,
			OwnLink:  link.wasPort || layout.IsOverlay(link.name),
		}, true
	case unix.RTM_NEWNEIGH, unix.RTM_DELNEIGH, unix.RTM_GETNEIGH:
		const stateOffset = 8
		if !links[indexIn(m.Data)].isVXLAN() {
			return e, false
		}
		values := attributes(m.Data, unix.SizeofNdMsg)
		addr := Addr(values[unix.NDA_DST])
		e = Event{Subject: Entry, Deleted: kind == unix.RTM_DELNEIGH, Dst: netip.PrefixFrom(addr, addr.BitLen())}
		if binary.NativeEndian.Uint16(m.Data[stateOffset:])&unix.NUD_PERMANENT != 0 {
			e.MAC = append(e.MAC, values[unix.NDA_LLADDR]...)
		}
		return e, true
	}
	return Event{Subject: Node}, true
}

func parseLinkEvent(m syscall.NetlinkMessage, links linkTable) (e Event, matters bool) {
	index, values := indexIn(m.Data), attributes(m.Data, unix.SizeofIfInfomsg)
	link := links.learnLink(index, values)
	// In its own family, a bridge tells of a port that has only left it as deleted.
	deleted := m.Header.Type == unix.RTM_DELLINK && m.Data[0] != unix.AF_BRIDGE
	if deleted {
		delete(links, index)
	}
	if link.isPod() {
		return Event{Subject: PodLink, Deleted: deleted, Link: cmp.Or(link.recordName, link.name)}, true
	}
	// A bridge announces its features anew for each port that comes or goes.
	const featuresChanged = 2 // IFLA_EVENT_FEATURES
	why := values[unix.IFLA_EVENT]
	onlyFeatures := len(why) == 4 && binary.NativeEndian.Uint32(why) == featuresChanged
	return Event{Subject: Node, Deleted: deleted, Link: link.name}, !onlyFeatures || link.isVXLAN()
}
