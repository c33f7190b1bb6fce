package lab

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os/exec"
	"slices"
	"strings"
	"sync"

	"github.com/vishvananda/netlink"

	"twill/internal/ipmath"
	"twill/internal/linux/kernel"
	"twill/internal/linux/netns"
)

// A Host is a network namespace with a name and addresses: the router, a node or a pod.
type Host struct {
	*netns.Namespace
	Name string
	// Addrs has one of each of the cluster's families, IPv4 first.
	Addrs []netip.Addr

	mu      sync.Mutex
	sockets []io.Closer
}

// NewHost makes a host that is joined to nothing.
func NewHost(name string) (*Host, error) {
	ns, err := netns.New()
	if err != nil {
		return nil, err
	}
	// Links that are made later take these from "default".
	h := &Host{Namespace: ns, Name: name}
	return h, h.Set(map[kernel.Sysctl]int{"net/ipv6/conf/default/accept_dad": 0, "net/ipv4/conf/all/rp_filter": 1})
}

// Addr returns the host's address in the family of another.
func (h *Host) Addr(like netip.Addr) netip.Addr {
	return h.Addrs[slices.IndexFunc(h.Addrs, func(a netip.Addr) bool { return a.Is4() == like.Is4() })]
}

// Set writes sysctls of the host.
func (h *Host) Set(settings map[kernel.Sysctl]int) error {
	return h.Do(func() error {
		for setting, value := range settings {
			if _, err := setting.Set(value); err != nil {
				return err
			}
		}
		return nil
	})
}

// Run runs a program on the host, and returns all that it printed.
func (h *Host) Run(cmd *exec.Cmd) (string, error) {
	var out bytes.Buffer
	cmd.Stdout, cmd.Stderr = &out, &out
	if err := h.Do(cmd.Run); err != nil {
		return out.String(), fmt.Errorf("%s on %s: %w: %s", strings.Join(cmd.Args, " "), h.Name, err, out.String())
	}
	return out.String(), nil
}

// Configure sets a link of the host up, with addresses and default routes.
func (h *Host) Configure(name string, addrs []netip.Prefix, gateways []netip.Addr) error {
	return h.Do(func() error {
		link, err := netlink.LinkByName(name)
		if err != nil {
			return err
		}
		errs := []error{netlink.LinkSetUp(link)}
		for _, addr := range addrs {
			errs = append(errs, kernel.AddAddress(link, addr))
		}
		for _, gateway := range gateways {
			errs = append(errs, netlink.RouteReplace(&netlink.Route{Dst: kernel.IPNet(ipmath.Default(gateway)), Gw: gateway.AsSlice()}))
		}
		return errors.Join(errs...)
	})
}

// Route sends the host's packets for one address to a neighbour.
func (h *Host) Route(dst netip.Addr, via *Host) error {
	return h.Do(func() error {
		return netlink.RouteReplace(&netlink.Route{Dst: kernel.IPNet(ipmath.Host(dst)), Gw: via.Addr(dst).AsSlice()})
	})
}

// keep has a socket closed with the host, whose namespace it would otherwise keep alive.
func (h *Host) keep(socket io.Closer) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.sockets = append(h.sockets, socket)
}

// Silence closes the host's listening sockets.
func (h *Host) Silence() {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, socket := range h.sockets {
		_ = socket.Close() // Only a second close fails.
	}
	h.sockets = nil
}

// Destroy ends the host without a word to anyone, as a power cut would.
func (h *Host) Destroy() {
	h.Silence()
	_ = h.Close() // Only a second close fails.
}
