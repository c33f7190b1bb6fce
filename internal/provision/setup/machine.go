// Package setup turns a bare machine into a member of a cluster. Every step can be run again.
package setup

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/internal/control/cluster"
	"twill/internal/ipmath"
	"twill/internal/linux/kernel"
	"twill/internal/linux/netns"
	"twill/internal/netfilter/firewall"
	"twill/subnet"
)

// ErrNotRoot reports a user who cannot set up a machine.
var ErrNotRoot = errors.New("only root can set up this machine; run it again with sudo")

// CheckMachine finds what would keep the daemon from running a backend, which may not be known yet.
// It tries in a namespace of its own, and so changes nothing.
func CheckMachine(backend subnet.BackendType) error {
	if os.Geteuid() != 0 {
		return ErrNotRoot
	}
	if !kernel.AtLeast(5, 10) {
		return errors.New("twill needs Linux 5.10 or later; upgrade the kernel")
	}
	scratch, err := netns.New()
	if err != nil {
		return fmt.Errorf("%w; twill needs the machine's real root, or a privileged container", err)
	}
	defer scratch.Close()
	return scratch.Do(func() error {
		links := []netlink.Link{
			&netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: "bridge"}},
			&netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: "veth"}, PeerName: "peer"},
		}
		needsTUN := backend == subnet.UDP
		switch attrs := (netlink.LinkAttrs{Name: "tunnel"}); backend {
		case subnet.VXLAN:
			links = append(links, &netlink.Vxlan{LinkAttrs: attrs, VxlanId: 1})
		case subnet.IPIP:
			links = append(links, &netlink.Iptun{LinkAttrs: attrs, Local: net.IPv4(192, 0, 2, 1)})
		case subnet.WireGuard:
			needsTUN = netlink.LinkAdd(&netlink.Wireguard{LinkAttrs: attrs}) != nil
		default:
		}
		errs := []error{firewall.Probe()}
		for _, link := range links {
			_, err := kernel.AddLink(link, "load the "+link.Type()+" module")
			errs = append(errs, err)
		}
		if err := unix.Access("/dev/net/tun", unix.R_OK|unix.W_OK); err != nil && needsTUN {
			errs = append(errs, fmt.Errorf("/dev/net/tun: %w; load the tun module", err))
		}
		return errors.Join(errs...)
	})
}

// checkPorts refuses an address at which a server could not listen.
func checkPorts(addr netip.Addr) error {
	for _, port := range []uint16{cluster.ControlPort, cluster.StorePort, cluster.PeerPort} {
		l, err := net.Listen("tcp", netip.AddrPortFrom(addr, port).String())
		if errors.Is(err, unix.EADDRNOTAVAIL) {
			return fmt.Errorf("a server must have its own address, and this machine does not have %s; choose another with --public-ip or --iface", addr)
		} else if err != nil {
			return fmt.Errorf("a server needs TCP port %d: %w; stop what listens there", port, err)
		}
		_ = l.Close()
	}
	return nil
}

// Ranges is the pod and service networks, with at most one of each family in each.
type Ranges struct{ Pods, Services []netip.Prefix }

// ChooseRanges refuses given ranges that collide with a route of the machine, and picks those that
// are missing: pods in the family of the machine's address, and services in the pods' families.
func ChooseRanges(given Ranges, own netip.Addr) (Ranges, error) {
	routes, err := kernel.Destinations()
	if err != nil {
		return given, err
	}
	return chooseRanges(given, own, routes)
}

func chooseRanges(r Ranges, own netip.Addr, routes []kernel.Destination) (Ranges, error) {
	// podman makes its first network here, but only when a container first needs it.
	taken := slices.Concat(r.Pods, r.Services, []netip.Prefix{netip.MustParsePrefix("10.88.0.0/16")})
	for _, route := range routes {
		taken = append(taken, route.Prefix)
	}
	for flag, given := range map[string][]netip.Prefix{"--network": r.Pods, "--service-network": r.Services} {
		for _, p := range given {
			if i := slices.IndexFunc(routes, func(route kernel.Destination) bool { return route.Prefix.Overlaps(p) }); i >= 0 {
				free, _ := ipmath.FreeLike(p, taken)
				return r, fmt.Errorf("%s %s collides with this machine's route to %s on %s; leave the flag out, or give a free range such as %s", flag, p, routes[i].Prefix, routes[i].Link, free)
			}
		}
	}
	var err error
	pick := func(family netip.Addr, v4, v6 string) netip.Prefix {
		p, found := ipmath.FreeLike(netip.MustParsePrefix(map[bool]string{true: v4, false: v6}[family.Is4()]), taken)
		if taken = append(taken, p); !found {
			err = errors.New("every private range collides with a route of this machine; give free ones with --network and --service-network")
		}
		return p
	}
	if len(r.Pods) == 0 {
		r.Pods = append(r.Pods, pick(own, "10.244.0.0/16", "fd00:10:244::/56"))
	}
	if len(r.Services) == 0 {
		for _, p := range r.Pods {
			r.Services = append(r.Services, pick(p.Addr(), "10.96.0.0/16", "fd00:10:96::/112"))
		}
	}
	return r, err
}
