package routing

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"twill/internal/linux/kernel"
	"twill/svc"
)

// notices is what is wrong without stopping the router: each hurts one service, or none.
type notices struct {
	invalid    map[svc.ID]error
	shortfalls map[svc.Frontend]shortfall
	node       map[string]error
	// nodePorts holds the frontends on which a process of the node might listen.
	nodePorts map[svc.Frontend]bool
	// dirty says that there may be something new to log.
	dirty  bool
	logged map[string]svc.ID
}

type shortfall struct {
	owner svc.ID
	err   error
}

func newNotices() notices {
	return notices{invalid: map[svc.ID]error{}, shortfalls: map[svc.Frontend]shortfall{}, node: map[string]error{}, nodePorts: map[svc.Frontend]bool{}}
}

func (n *notices) setNode(topic string, err error) {
	if delete(n.node, topic); err != nil {
		n.node[topic], n.dirty = err, true
	}
}

func (n *notices) routesReplaced(routes []*svc.Route, engine svc.Engine) {
	clear(n.shortfalls)
	clear(n.nodePorts)
	n.routesChanged(nil, routes, engine)
}

func (n *notices) routesChanged(gone, come []*svc.Route, engine svc.Engine) {
	for _, r := range gone {
		delete(n.shortfalls, r.Frontend)
		delete(n.nodePorts, r.Frontend)
	}
	for _, r := range come {
		if err := engine.Shortfall(r); err != nil {
			n.shortfalls[r.Frontend] = shortfall{r.Owner, err}
		}
		if r.Kind != svc.ClusterIP && r.Kind != svc.HostPort {
			n.nodePorts[r.Frontend] = true
		}
	}
	n.dirty = true
}

// Summary is the router's part of the node's status.
type Summary struct {
	Services, Frontends int
	Notices             []string
}

// Summary returns the state of the router, which is empty once it has stopped.
func (r *Router) Summary(ctx context.Context) (s Summary) {
	_ = r.call(ctx, func() { s = Summary{len(r.services), r.table.Len(), slices.Sorted(maps.Keys(r.listNotices()))} })
	return s
}

// listNotices returns each notice, with the owner of the route that it is about, if there is one.
func (r *Router) listNotices() map[string]svc.ID {
	all := map[string]svc.ID{}
	note := func(owner svc.ID, format string, args ...any) {
		all[r.describe(owner)+": "+fmt.Sprintf(format, args...)] = owner
	}
	for id, err := range r.notices.invalid {
		note(id, "%v", err)
	}
	for _, s := range r.notices.shortfalls {
		note(s.owner, "%v", s.err)
	}
	for _, err := range r.notices.node {
		all[err.Error()] = ""
	}
	for _, c := range r.table.Clashes() {
		note(c.Loser.Owner, "%s is not served, since the older %s has it", c.Loser.Frontend, r.describe(c.Holder.Owner))
	}
	for id, check := range r.checks.checks {
		if check.err != nil {
			note(id, "its health-check port is closed: %v", check.err)
		}
	}
	if len(r.notices.nodePorts) > 0 {
		for _, l := range kernel.Listeners() {
			if route := r.hiddenBy(l); route != nil {
				note(route.Owner, "its port %d/%s takes the traffic of %s, which listens there", l.Addr.Port(), l.Protocol, l.Process())
			}
		}
	}
	return all
}

// hiddenBy returns a route that takes the connections that a socket of the node waits for, or nil.
func (r *Router) hiddenBy(l kernel.Listener) *svc.Route {
	for _, addr := range append(slices.Clip(r.node.Load().Addrs), loopback) {
		f := svc.Frontend{Addr: netip.AddrPortFrom(addr, l.Addr.Port()), Protocol: l.Protocol}
		if route := r.table.Lookup(f); route != nil && r.notices.nodePorts[f] && l.Answers(f) && !route.Serves(f.Addr) {
			return route
		}
	}
	return nil
}

// logNotices logs each notice once, when it appears.
func (r *Router) logNotices() {
	if !r.notices.dirty {
		return
	}
	logged := r.listNotices()
	for notice, owner := range logged {
		if _, old := r.notices.logged[notice]; !old {
			r.config.Log.Warn("service routing falls short", "problem", notice)
			r.config.Warn(owner, notice)
		}
	}
	r.notices.logged, r.notices.dirty = logged, false
}
