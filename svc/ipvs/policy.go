package ipvs

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"

	"twill/internal/ipmath"
	"twill/internal/linux/kernel"
	"twill/internal/netfilter/firewall"
	"twill/internal/node/layout"
	"twill/internal/reconcile/plan"
	"twill/internal/reconcile/repair"
	"twill/svc"
)

// The routing tables that the firewall's marks select.
const (
	deliverTable  = 7116
	oversizeTable = 7117
)

// A policy is the routes that take marked packets to IPVS. The zero value has none.
//
// Its tables lead only to the frontends' addresses. A default route would also catch the packets of a VPN whose mark
// has one of twill's bits. And with src_valid_mark, the kernel looks up a packet's source under its mark, and would
// take every client for the node itself.
type policy struct {
	subnets  []netip.Prefix
	marks    firewall.Marks
	networks []netip.Prefix
	// outside counts the virtual servers at each address that is in no service network.
	outside map[netip.Addr]int
}

// recount starts again from all routes, and changes nothing in the kernel.
func (p *policy) recount(serviceNetworks []netip.Prefix, routes []*svc.Route) {
	p.networks, p.outside = serviceNetworks, map[netip.Addr]int{}
	p.count(routes, +1)
}

// count adds sign to the uses of the routes' addresses, and returns those that this brings into use or out of it.
func (p *policy) count(routes []*svc.Route, sign int) (flipped []netip.Prefix) {
	for _, r := range routes {
		addr := r.Frontend.Addr.Addr()
		if !serves(r) || ipmath.Within(p.networks, addr) {
			continue
		}
		before := p.outside[addr]
		p.outside[addr] += sign
		if before+sign == 0 {
			delete(p.outside, addr)
		}
		if before == 0 || before+sign == 0 {
			flipped = append(flipped, ipmath.Host(addr))
		}
	}
	return flipped
}

func (p *policy) add(come []*svc.Route) error {
	routes, err := p.routesTo(p.count(come, +1))
	return errors.Join(err, plan.Each(routes, kernel.PutRoute))
}

func (p *policy) remove(gone []*svc.Route) error {
	routes, err := p.routesTo(p.count(gone, -1))
	return errors.Join(err, plan.Each(routes, kernel.DeleteRoute))
}

func (p *policy) routesTo(destinations []netip.Prefix) (kernel.Routes, error) {
	if len(destinations) == 0 {
		return nil, nil
	}
	bridge, err := netlink.LinkByName(layout.Bridge)
	if err != nil {
		return nil, fmt.Errorf("look up %s: %w", layout.Bridge, err)
	}
	routes := kernel.Routes{}
	for _, dst := range destinations {
		routes[kernel.RouteKey{Table: deliverTable, Dst: dst}] = kernel.Route{Type: kernel.Local, Link: kernel.LoopbackIndex}
		if dst.Addr().Is4() {
			routes[kernel.RouteKey{Table: oversizeTable, Dst: dst}] = kernel.Route{Link: bridge.Attrs().Index}
		}
	}
	return routes, nil
}

// sync makes the kernel hold exactly the policy's routes and rules.
func (p *policy) sync(witness repair.Witness) error {
	destinations := slices.Clone(p.networks)
	for addr := range p.outside {
		destinations = append(destinations, ipmath.Host(addr))
	}
	routes, err := p.routesTo(destinations)
	if err != nil {
		return err
	}
	ours := func(key kernel.RouteKey, _ kernel.Route) bool { return isOwnTable(key.Table) }
	if err := errors.Join(kernel.SyncRoutes(routes, ours, witness), syncRules(p.subnets, p.marks, witness)); err != nil {
		return fmt.Errorf("write the policy routes for IPVS: %w", err)
	}
	return nil
}

func isOwnTable(table int) bool { return table == deliverTable || table == oversizeTable }
