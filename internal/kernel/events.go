package kernel

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// WatchChanges calls changed after each event that may have undone our work or moved the node: a
// link other than a pod's changes, an address does, or a route of ours goes. It calls
// podChanged after each event of a pod's link, and returns when the context ends.
func WatchChanges(ctx context.Context, changed, podChanged func()) error {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return fmt.Errorf("watch the kernel: %w", err)
	}
	socket := os.NewFile(uintptr(fd), "netlink")
	defer socket.Close()
	const groups = unix.RTMGRP_LINK | unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR | unix.RTMGRP_IPV4_ROUTE | unix.RTMGRP_IPV6_ROUTE
	if err := unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: groups}); err != nil {
		return fmt.Errorf("watch the kernel: %w", err)
	}
	defer context.AfterFunc(ctx, func() { _ = socket.Close() })()
	for buffer := make([]byte, 1<<16); ; {
		switch n, err := socket.Read(buffer); {
		case ctx.Err() != nil:
			return nil
		case errors.Is(err, unix.ENOBUFS):
			changed()
			podChanged()
		case err != nil:
			return fmt.Errorf("watch the kernel: %w", err)
		default:
			dispatch(buffer[:n], changed, podChanged)
		}
	}
}

func dispatch(datagram []byte, changed, podChanged func()) {
	messages, err := syscall.ParseNetlinkMessage(datagram)
	if err != nil {
		changed()
	}
	for i := range messages {
		switch m := &messages[i]; m.Header.Type {
		case unix.RTM_NEWADDR, unix.RTM_DELADDR:
			changed()
		case unix.RTM_DELROUTE:
			const protocolOffset = 5
			if len(m.Data) > protocolOffset && m.Data[protocolOffset] == Protocol {
				changed()
			}
		case unix.RTM_NEWLINK, unix.RTM_DELLINK:
			attrs, _ := syscall.ParseNetlinkRouteAttr(m)
			for _, a := range attrs {
				switch {
				case a.Attr.Type != unix.IFLA_IFNAME:
				case strings.HasPrefix(string(a.Value), "veth"):
					podChanged()
				default:
					changed()
				}
			}
		}
	}
}
