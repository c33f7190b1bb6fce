package routing

import (
	"context"
	"log/slog"
	"maps"
	"slices"

	"twill/internal/diagnose"
	"twill/internal/linux/kernel"
	"twill/svc"
	"twill/svc/userspace"
)

// Describe returns the services that a query picks, with their routes and those of the host ports.
func (r *Router) Describe(ctx context.Context, q diagnose.Query) (d diagnose.Routing, err error) {
	err = r.call(ctx, func() { d = r.pick(q) })
	return d, err
}

// Recall is Describe for a node whose daemon does not run. It touches nothing.
func Recall(s diagnose.Setup, q diagnose.Query) (diagnose.Routing, error) {
	r := &Router{table: svc.NewTable(), services: map[svc.ID]*svc.Service{}, notices: newNotices(), saver: newSaver(s.Paths), config: Config{
		Settings: Settings{Zone: s.Zone, NodePortRanges: s.NodePortRanges, NodePortLoopback: s.NodePortLoopback},
		Paths:    s.Paths, NodeName: s.Name, Firewall: s.Firewall, Log: slog.New(slog.DiscardHandler),
	}}
	addrs, err := ownAddrs()
	r.node.Store(r.config.nodeAt(addrs))
	if s.Engine != string(Off) {
		for _, service := range r.Saved() {
			r.setRoutes(&service)
		}
	}
	r.readPods()
	return r.pick(q), err
}

func (r *Router) pick(q diagnose.Query) diagnose.Routing {
	d := diagnose.Routing{Self: *r.node.Load(), Titles: map[svc.ID]string{}}
	owners := slices.Collect(maps.Keys(r.pods))
	for id, s := range r.services {
		if !q.Picks(s) {
			if q.Others--; q.Others < 0 {
				continue
			}
		}
		d.Services, owners = append(d.Services, *s), append(owners, id)
	}
	slices.Sort(owners)
	for _, id := range owners {
		d.Titles[id] = r.describe(id)
		for _, route := range r.table.Claims(id) {
			holder := r.table.Lookup(route.Frontend)
			if holder.Owner != id {
				d.Losers, d.Titles[holder.Owner] = append(d.Losers, route), r.describe(holder.Owner)
			}
			if _, picked := slices.BinarySearch(owners, holder.Owner); holder == route || !picked {
				d.Routes = append(d.Routes, holder)
			}
		}
	}
	return d
}

// Owners returns the services that some frontends are of.
func (r *Router) Owners(ctx context.Context, frontends []svc.Frontend) (map[svc.Frontend]svc.ID, error) {
	owners := map[svc.Frontend]svc.ID{}
	return owners, r.call(ctx, func() {
		for _, f := range frontends {
			if route := r.table.Lookup(f); route != nil && route.Kind != svc.HostPort {
				owners[f] = route.Owner
			}
		}
	})
}

// Proxied returns the connections that the daemon itself carries.
func (r *Router) Proxied() []kernel.Flow {
	if proxy, ok := r.engine.(*userspace.Engine); ok {
		return proxy.Flows()
	}
	return nil
}
