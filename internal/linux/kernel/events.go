package kernel

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// A Subject is what an Event is about.
type Subject uint8

// The subjects.
const (
	// Anything stands for events that were lost, or could not be read.
	Anything Subject = iota
	// Node is a link other than a pod's, an address, or a policy rule.
	Node
	// PodLink is also any link's queueing discipline.
	PodLink
	OneRoute
	// Entry is a neighbour or a forwarding entry of a tunnel.
	Entry
)

// An Event is a change in the kernel, whoever made it.
type Event struct {
	Subject Subject
	Deleted bool
	// Dst is a route's, or an entry's address.
	Dst netip.Prefix
	// Ours says that a route has our protocol number, and Replaced that it took another's place.
	Ours, Replaced bool
	// MAC is set for an entry that is permanent.
	MAC net.HardwareAddr
}

// podPause lets the dozen events of a new pod gather. The plugin would otherwise pay for a wake-up with each,
// as it would if Go's poller had the socket.
const podPause = 5 * time.Millisecond

// Watch tells of each event until the context ends. It first tells of Anything, since what came before
// it listened was lost.
func Watch(ctx context.Context, tunnels []string, tell func(Event)) error {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return fmt.Errorf("watch the kernel: %w", err)
	}
	defer func() { _ = unix.Close(fd) }()
	const groups = unix.RTMGRP_LINK | unix.RTMGRP_NEIGH | unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR | unix.RTMGRP_IPV4_ROUTE | unix.RTMGRP_IPV6_ROUTE |
		unix.RTMGRP_TC | unix.RTMGRP_IPV4_RULE | 1<<(unix.RTNLGRP_IPV6_RULE-1)
	if err := unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: groups}); err != nil {
		return fmt.Errorf("watch the kernel: %w", err)
	}
	alarm, release, err := Alarm(ctx)
	if err != nil {
		return fmt.Errorf("watch the kernel: %w", err)
	}
	defer release()
	indexes, amongPods := map[int]bool{}, false
	pass := func(e Event) {
		amongPods = e.Subject == PodLink
		if e.Subject == Anything || e.Subject == Node {
			clear(indexes)
			for _, name := range tunnels {
				if link, _ := FindLink(name); link != nil {
					indexes[link.Attrs().Index] = true
				}
			}
		}
		tell(e)
	}
	pass(Event{})
	for buffer := make([]byte, 1<<16); ; {
		n, err := unix.Read(fd, buffer)
		switch {
		case ctx.Err() != nil:
			return nil
		case errors.Is(err, unix.EAGAIN):
			if amongPods {
				time.Sleep(podPause)
			}
			amongPods = false
			_, _ = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}, {Fd: int32(alarm), Events: unix.POLLIN}}, -1) // The read tells of a failure.
			continue
		case err != nil && !errors.Is(err, unix.ENOBUFS):
			return fmt.Errorf("watch the kernel: %w", err)
		}
		messages, unreadable := syscall.ParseNetlinkMessage(buffer[:max(n, 0)])
		if err != nil || unreadable != nil {
			pass(Event{})
		}
		for _, m := range messages {
			if e, matters := parseEvent(m, indexes); matters {
				pass(e)
			}
		}
	}
}

func parseEvent(m syscall.NetlinkMessage, tunnels map[int]bool) (e Event, matters bool) {
	// A route's header and a neighbour's are of one size.
	if len(m.Data) < unix.SizeofRtMsg {
		return Event{Subject: Node}, true
	}
	// A link's header has the index where a neighbour's does.
	const indexOffset = 4
	index := int(binary.NativeEndian.Uint32(m.Data[indexOffset:]))
	switch kind := m.Header.Type; kind {
	case unix.RTM_NEWLINK, unix.RTM_DELLINK:
		const featuresChanged = 2 // IFLA_EVENT_FEATURES
		values := attributes(m.Data, unix.SizeofIfInfomsg)
		if strings.HasPrefix(string(values[unix.IFLA_IFNAME]), "veth") {
			return Event{Subject: PodLink}, true
		}
		// A bridge announces its features anew for each port that comes or goes.
		if why := values[unix.IFLA_EVENT]; len(why) == 4 && binary.NativeEndian.Uint32(why) == featuresChanged {
			return Event{Subject: Node}, tunnels[index]
		}
	case unix.RTM_NEWQDISC, unix.RTM_DELQDISC:
		return Event{Subject: PodLink}, true
	case unix.RTM_NEWTCLASS, unix.RTM_DELTCLASS, unix.RTM_NEWTFILTER, unix.RTM_DELTFILTER, unix.RTM_NEWACTION, unix.RTM_DELACTION, unix.RTM_NEWCHAIN, unix.RTM_DELCHAIN:
		return e, false
	case unix.RTM_NEWROUTE, unix.RTM_DELROUTE:
		const lengthOffset, protocolOffset = 1, 5
		return Event{
			Subject: OneRoute, Deleted: kind == unix.RTM_DELROUTE, Ours: m.Data[protocolOffset] == Protocol, Replaced: m.Header.Flags&unix.NLM_F_REPLACE != 0,
			Dst: netip.PrefixFrom(Addr(attributes(m.Data, unix.SizeofRtMsg)[unix.RTA_DST]), int(m.Data[lengthOffset])),
		}, true
	case unix.RTM_NEWNEIGH, unix.RTM_DELNEIGH, unix.RTM_GETNEIGH:
		const stateOffset = 8
		if !tunnels[index] {
			return e, false
		}
		values := attributes(m.Data, unix.SizeofNdMsg)
		addr := Addr(values[unix.NDA_DST])
		if e = (Event{Subject: Entry, Deleted: kind == unix.RTM_DELNEIGH, Dst: netip.PrefixFrom(addr, addr.BitLen())}); binary.NativeEndian.Uint16(m.Data[stateOffset:])&unix.NUD_PERMANENT != 0 {
			e.MAC = append(e.MAC, values[unix.NDA_LLADDR]...)
		}
		return e, true
	}
	return Event{Subject: Node}, true
}
