// Package routes keeps the routes to other nodes' subnets, for every backend.
package routes

import (
	"errors"
	"fmt"
	"log/slog"

	"twill/backend"
	"twill/internal/linux/kernel"
	"twill/internal/node/layout"
	"twill/internal/reconcile/plan"
	"twill/internal/reconcile/repair"
	"twill/subnet"
)

// lastResort is the metric of the route for the parts of the network that no node has. It yields
// to any other route for the whole network, such as that of flannel's udp backend.
const lastResort = 1 << 20

// A Table is the routes to the peers.
type Table struct {
	network  subnet.Config
	underlay backend.Underlay
	log      *slog.Logger
	witness  repair.Witness
	route    func(subnet.Block) (kernel.Route, error)
	applied  kernel.Routes
}

// New returns a table in which route says how each peer is reached.
func New(o backend.Options, route func(subnet.Block) (kernel.Route, error)) *Table {
	return &Table{network: o.Network, underlay: o.Underlay, log: o.Log, witness: o.Witness, route: route, applied: kernel.Routes{}}
}

// Sync makes the kernel hold the routes to exactly these peers. Packets for the rest of the
// network are answered with ICMP; they would otherwise leave by the default route.
func (t *Table) Sync(peers []subnet.Block) error {
	bridge, err := kernel.FindLink(layout.Bridge)
	if err != nil {
		return err
	}
	want, skipped := t.desired(peers)
	for _, network := range t.network.Networks() {
		want[kernel.RouteKey{Dst: network, Metric: lastResort}] = kernel.Route{Type: kernel.Unreachable}
	}
	t.applied = want
	// Our routes on the bridge, and those in other tables, belong to service routing.
	err = kernel.SyncRoutes(want, func(key kernel.RouteKey, r kernel.Route) bool {
		return key.Table == 0 && (bridge == nil || r.Link != bridge.Attrs().Index)
	}, t.witness)
	return SomePeers(skipped, err)
}

// Update replaces the routes to some peers by those to others.
func (t *Table) Update(gone, come []subnet.Block) error {
	had := kernel.Routes{}
	for _, peer := range gone {
		key := kernel.RouteKey{Dst: peer.Subnet}
		if route, ok := t.applied[key]; ok {
			had[key] = route
			delete(t.applied, key)
		}
	}
	want, skipped := t.desired(come)
	for key, route := range want {
		t.applied[key] = route
	}
	p := plan.Diff(had, want)
	err := errors.Join(plan.Each(p.Put, kernel.PutRoute), plan.Each(p.Delete, kernel.DeleteRoute))
	if err == nil {
		t.report(p)
	}
	return SomePeers(skipped, err)
}

func (t *Table) desired(peers []subnet.Block) (kernel.Routes, error) {
	want := kernel.Routes{}
	var errs []error
	for _, peer := range peers {
		route, err := t.route(peer)
		if err != nil {
			errs = append(errs, fmt.Errorf("%s at %s: %w", peer.Subnet, peer.PublicIP, err))
			continue
		}
		// Without a tunnel, nothing else tells pods that were started before the path's MTU was set.
		if mtu, uplink := t.network.Backend.MTU, t.underlay[subnet.FamilyOf(peer.PublicIP)]; route.Gateway == peer.PublicIP && !route.OnLink && mtu < uplink.MTU {
			route.MTU = mtu
		}
		want[kernel.RouteKey{Dst: peer.Subnet}] = route
	}
	return want, errors.Join(errs...)
}

func (t *Table) report(p plan.Plan[kernel.RouteKey, kernel.Route]) {
	for key := range p.Put {
		t.log.Info("route set", "subnet", key.Dst)
	}
	for key := range p.Delete {
		t.log.Info("route removed", "subnet", key.Dst)
	}
}

// SomePeers joins failures that concern single peers. It returns nil if all are nil.
func SomePeers(errs ...error) error {
	err := errors.Join(errs...)
	if err == nil || errors.Is(err, backend.ErrSomePeers) {
		return err
	}
	return fmt.Errorf("%w: %w", backend.ErrSomePeers, err)
}
