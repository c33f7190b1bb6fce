package plugin

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"time"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/plugins/pkg/ns"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/internal/ipmath"
	"twill/internal/linux/bridge"
	"twill/internal/linux/kernel"
	"twill/internal/node/localapi"
	"twill/internal/node/pods"
	"twill/subnet"
)

// carrierWait bounds the wait for the kernel to notice a link's carrier, which it does in the
// background, once a second at worst.
const carrierWait = 5 * time.Second

// A pod is one attachment while it is being made.
type pod struct {
	pods.Record
	netns   ns.NetNS
	network localapi.Network
	mac     net.HardwareAddr

	bridge, hostEnd, podEnd netlink.Link
}

// makeVeth creates the pair with its far end already in the pod and named, in one step that a
// kill cannot divide.
func (p *pod) makeVeth() (err error) {
	if p.bridge, err = bridge.Ensure(p.network.Subnets, p.network.MTU, nil); err != nil {
		return err
	}
	if p.mac == nil {
		p.mac = kernel.RandomMAC()
	}
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.MTU, attrs.HardwareAddr = p.Veth(), p.network.MTU, kernel.RandomMAC()
	veth := netlink.NewVeth(attrs)
	veth.PeerName, veth.PeerHardwareAddr, veth.PeerNamespace = p.IfName, p.mac, netlink.NsFd(p.netns.Fd())
	p.hostEnd, err = kernel.AddLink(veth, "load the veth module")
	if errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("the pod already has an interface named %s", p.IfName)
	}
	return err
}

// plugIn makes the node's end a port of the bridge, and leaves it down.
func (p *pod) plugIn() error {
	// A port needs no address, and each that has one adds routes and chatter.
	_, _ = kernel.Sysctl("net/ipv6/conf/" + p.Veth() + "/disable_ipv6").Set(1)
	if err := netlink.LinkSetMaster(p.hostEnd, p.bridge); err != nil {
		return fmt.Errorf("attach %s to %s: %w", p.Veth(), p.bridge.Attrs().Name, err)
	}
	return nil
}

// wire brings the pair into use, and returns once packets pass.
func (p *pod) wire() error {
	if err := netlink.LinkSetUp(p.hostEnd); err != nil {
		return fmt.Errorf("set %s up: %w", p.Veth(), err)
	}
	if err := p.netns.Do(func(ns.NetNS) error { return p.configure() }); err != nil {
		return err
	}
	for _, addr := range p.Addrs {
		// The node may remember the address's last holder. As a rule there is no such entry.
		_ = netlink.NeighDel(&netlink.Neigh{LinkIndex: p.bridge.Attrs().Index, IP: addr.AsSlice()})
	}
	if err := errors.Join(awaitCarrier(p.hostEnd), awaitCarrier(p.bridge)); err != nil {
		return err
	}
	_ = p.netns.Do(func(ns.NetNS) error { return p.announce() }) // Without it, the pod is only found later.
	// Hairpin mode comes last: it would send the announcement back, and IPv6 logs that as a conflict.
	return bridge.Attach(p.bridge, p.hostEnd)
}

// announce corrects the other pods that remember the last holder of an address. It runs in the pod's namespace, once
// the bridge's port forwards. The kernel announces a link's addresses when it is given a MAC, even the one that it has.
func (p *pod) announce() error {
	_, _ = kernel.Sysctl("net/ipv4/conf/" + p.IfName + "/arp_notify").Set(1)
	if p.Addrs[len(p.Addrs)-1].Is6() {
		notify := kernel.Sysctl("net/ipv6/conf/" + p.IfName + "/ndisc_notify")
		_, _ = notify.Set(1)
		defer func() { _, _ = notify.Set(0) }()
	}
	return netlink.LinkSetHardwareAddr(p.podEnd, p.mac)
}

// configure runs in the pod's namespace.
func (p *pod) configure() error {
	link, err := netlink.LinkByName(p.IfName)
	if err != nil {
		return fmt.Errorf("find %s in the pod: %w", p.IfName, err)
	}
	p.podEnd = link
	for i, addr := range p.Addrs {
		if addr.Is6() {
			// Some runtimes turn IPv6 off in a new namespace.
			for setting, value := range map[string]int{"disable_ipv6": 0, "accept_dad": 0, "accept_ra": 0} {
				_, _ = kernel.Sysctl("net/ipv6/conf/" + p.IfName + "/" + setting).Set(value)
			}
		}
		if err := kernel.AddAddress(link, netip.PrefixFrom(addr, p.network.Subnets[i].Bits())); err != nil {
			return err
		}
	}
	if p.network.MaxSegments > 0 {
		_ = netlink.LinkSetGSOMaxSegs(link, p.network.MaxSegments) // It only adds speed.
	}
	if err := netlink.LinkSetUp(link); err != nil {
		return fmt.Errorf("set %s up in the pod: %w", p.IfName, err)
	}
	for _, r := range p.routes() {
		err := netlink.RouteAdd(&netlink.Route{LinkIndex: link.Attrs().Index, Dst: kernel.IPNet(r.dst), Gw: r.gateway.AsSlice()})
		// A pod's first interface keeps its routes when it is given a second.
		if err != nil && !errors.Is(err, unix.EEXIST) {
			return fmt.Errorf("add the pod's route to %s: %w", r.dst, err)
		}
	}
	return awaitCarrier(link)
}

type route struct {
	dst     netip.Prefix
	gateway netip.Addr
}

func (p *pod) routes() []route {
	var routes []route
	for i, s := range p.network.Subnets {
		gateway := subnet.Gateway(s)
		routes = append(routes, route{p.network.Networks[i], gateway}, route{ipmath.Default(gateway), gateway})
		// Another of the pod's networks may have the default route, now or later.
		for _, services := range p.network.ServiceNetworks {
			if services.Addr().Is4() == gateway.Is4() {
				routes = append(routes, route{services, gateway})
			}
		}
	}
	return routes
}

func awaitCarrier(link netlink.Link) error {
	for deadline := time.Now().Add(carrierWait); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		now, err := netlink.LinkByIndex(link.Attrs().Index)
		if err != nil {
			return fmt.Errorf("look up %s: %w", link.Attrs().Name, err)
		}
		if now.Attrs().RawFlags&unix.IFF_RUNNING != 0 {
			return nil
		}
	}
	return fmt.Errorf("%s has no carrier after %s", link.Attrs().Name, carrierWait)
}

// markFinished names the pod in the veth's alias, where `ip link` shows it. A veth without one is
// that of an ADD that was killed.
func (p *pod) markFinished() error {
	const longestAlias = 255
	quoted := strconv.QuoteToASCII(p.Title())
	if err := netlink.LinkSetAlias(p.hostEnd, quoted[1:min(len(quoted)-1, longestAlias)]); err != nil {
		return fmt.Errorf("name %s: %w", p.Veth(), err)
	}
	return nil
}

// removeForeignVeth deletes the link of a pod that flannel's plugin made, which has no record and
// can only be found from inside. If the namespace is gone, so is the link.
func removeForeignVeth(args *skel.CmdArgs, record pods.Record) {
	if record.ContainerID != "" || args.Netns == "" {
		return
	}
	ports, _ := bridge.Ports()
	netns, err := openPodNamespace(args.Netns)
	if err != nil {
		return
	}
	defer netns.Close()
	_ = netns.Do(func(ns.NetNS) error {
		link, err := netlink.LinkByName(args.IfName)
		for _, port := range ports {
			// A port with our alias is another container's, whose ADD came first in this namespace.
			if err == nil && port.Attrs().Alias == "" && port.Attrs().Index == link.Attrs().ParentIndex && port.Attrs().ParentIndex == link.Attrs().Index {
				return netlink.LinkDel(link)
			}
		}
		return err
	})
}
