package routing

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"path/filepath"
	"slices"
	"time"

	"github.com/vishvananda/netlink"

	"twill/internal/ipmath"
	"twill/internal/linux/kernel"
	"twill/internal/node/layout"
	"twill/internal/node/statefile"
	"twill/internal/reconcile/repair"
	"twill/subnet"
	"twill/svc"
)

// loopback is the one address of 127.0.0.0/8 that serves ports. IPv6 cannot route its own.
var loopback = netip.AddrFrom4([4]byte{127, 0, 0, 1})

// readNode follows a change to the node's addresses, which node ports and host ports are served on.
func (r *Router) readNode() {
	addrs, err := ownAddrs()
	if r.notices.setNode("addresses", err); err != nil {
		return
	}
	if !r.synced.IsZero() && r.keepRoutes() != nil {
		r.synced = time.Time{}
	}
	if old := r.node.Load(); old.Subnets != nil && slices.Equal(old.Addrs, addrs) {
		return
	}
	r.node.Store(r.config.nodeAt(addrs))
	for _, s := range r.services {
		r.putService(s)
	}
	r.readPods()
}

func (c Config) nodeAt(addrs []netip.Addr) *svc.Node {
	node := &svc.Node{Name: c.NodeName, Zone: c.Zone, Subnets: c.Firewall.Subnets, Addrs: addrs}
	for _, addr := range addrs {
		if len(c.NodePortRanges) == 0 || ipmath.Within(c.NodePortRanges, addr) {
			node.NodePortAddrs = append(node.NodePortAddrs, addr)
		}
	}
	if c.NodePortLoopback {
		node.NodePortAddrs = append(node.NodePortAddrs, loopback)
	}
	return node
}

// ownAddrs leaves out the addresses that kube-proxy binds, and the tunnel's, which comes and goes
// with the device.
func ownAddrs() ([]netip.Addr, error) {
	all, err := kernel.NodeAddresses()
	var addrs []netip.Addr
	for _, a := range all {
		if name := a.Link.Name; name == layout.Bridge || !layout.IsOverlay(name) && name != layout.KubeIPVS {
			addrs = append(addrs, a.Prefix.Addr())
		}
	}
	slices.SortFunc(addrs, netip.Addr.Compare)
	return slices.Compact(addrs), err
}

// prepareNode gives the node a route to the service network. The node's own connections need one
// before they are translated, and this one gives them a source that every pod can answer.
func (r *Router) prepareNode(witness repair.Witness) error {
	bridge, err := netlink.LinkByName(layout.Bridge)
	if err != nil {
		return fmt.Errorf("look up %s: %w", layout.Bridge, err)
	}
	index, want := bridge.Attrs().Index, kernel.Routes{}
	if index != r.bridgeIndex {
		// A new bridge lacks the settings and policy routes of the old one.
		r.bridgeIndex, r.synced = index, time.Time{}
	}
	for _, network := range r.config.Firewall.ServiceNetworks {
		for _, s := range r.config.Firewall.Subnets {
			if s.Addr().Is4() == network.Addr().Is4() {
				want[kernel.RouteKey{Dst: network}] = kernel.Route{Link: index, Source: subnet.Gateway(s)}
			}
		}
	}
	return kernel.SyncRoutes(want, func(key kernel.RouteKey, route kernel.Route) bool { return key.Table == 0 && route.Link == index }, witness)
}

// bridgeNetfilter makes a reply between two pods of the node pass conntrack, which has to undo the
// service's DNAT.
func (r *Router) bridgeNetfilter() error {
	for _, network := range r.config.Firewall.Networks {
		setting := kernel.BridgeNetfilter(network.Addr().Is4())
		_, err := setting.Set(1)
		if errors.Is(err, fs.ErrNotExist) {
			if err = kernel.LoadModule("br_netfilter"); err == nil {
				_, err = setting.Set(1)
			}
		}
		if err != nil {
			return fmt.Errorf("turn on bridge netfilter: %w", err)
		}
	}
	return nil
}

// loopbackEverywhere lets packets from 127.0.0.1 leave by any link. A file in the state folder
// says that it was we who turned it on.
const loopbackEverywhere kernel.Sysctl = "net/ipv4/conf/all/route_localnet"

func loopbackNote(p layout.Paths) string { return filepath.Join(p.StateDir, "route_localnet") }

// openLoopback lets ports on 127.0.0.1 work. It runs once the firewall guards the loopback.
func (r *Router) openLoopback() error {
	if !r.config.Firewall.Networks[0].Addr().Is4() {
		return nil
	}
	if _, err := kernel.Sysctl("net/ipv4/conf/" + layout.Bridge + "/route_localnet").Set(1); err != nil {
		return err
	}
	if !r.config.NodePortLoopback {
		return closeLoopback(r.config.Paths)
	}
	if on, err := loopbackEverywhere.Get(); on != 0 || err != nil {
		return err
	}
	if _, err := statefile.Write(loopbackNote(r.config.Paths), nil, 0o600); err != nil {
		return err
	}
	_, err := loopbackEverywhere.Set(1)
	return err
}

func closeLoopback(p layout.Paths) error {
	if !statefile.Exists(loopbackNote(p)) {
		return nil
	}
	if _, err := loopbackEverywhere.Set(0); err != nil {
		return err
	}
	return statefile.Remove(loopbackNote(p))
}
