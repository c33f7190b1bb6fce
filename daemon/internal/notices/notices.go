// Package notices lists what is wrong with single services, and tells of each once. It looks at the node's sockets
// in its own goroutine, so that neither the kernel's programming nor a scrape waits for that.
package notices

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"time"

	"twill/daemon/internal/frontends"
	"twill/daemon/internal/routing"
	"twill/internal/linux/kernel"
	"twill/internal/reconcile/loop"
	"twill/internal/reconcile/publish"
	"twill/svc"
)

// Inputs is what the lister reads.
type Inputs struct {
	Frontends  *frontends.Table
	Self       *publish.Value[svc.Node]
	Shortfalls *publish.Map[svc.Frontend, routing.Shortfall]
	// Invalid and ClosedPorts say what is wrong with single services.
	Invalid, ClosedPorts *publish.Map[svc.ID, string]
	// Warn hears once of each way in which a service is not fully served.
	Warn func(svc.ID, string)
}

// A Lister publishes the notices.
type Lister struct {
	in      Inputs
	log     *slog.Logger
	loop    *loop.Loop
	notices publish.Var[[]string]
}

// New returns one that has no notices until it is run.
func New(env *loop.Env, in Inputs) *Lister {
	l := &Lister{in: in, log: env.Log}
	l.loop = env.New(loop.Options{Name: "notices", Sync: l.list, Every: 30 * time.Second, Stretch: 1000, Throttle: 1})
	for _, input := range []publish.Source{in.Frontends, in.Shortfalls, in.Invalid, in.ClosedPorts} {
		input.Notify(func() { l.loop.WakeIn(time.Second) })
	}
	return l
}

// Notices is sorted.
func (l *Lister) Notices() *publish.Value[[]string] { return &l.notices.Value }

// Refresh returns once Notices is current, since no event tells of a process that begins to listen.
func (l *Lister) Refresh(ctx context.Context) error { return l.loop.Flush(ctx) }

// Run works until the context ends.
func (l *Lister) Run(ctx context.Context) error { return l.loop.Run(ctx) }

func (l *Lister) list(context.Context) error {
	table, owners := l.in.Frontends, map[string]svc.ID{}
	note := func(owner svc.ID, text string) { owners[table.Title(owner)+": "+text] = owner }
	for _, problems := range []*publish.Map[svc.ID, string]{l.in.Invalid, l.in.ClosedPorts} {
		for id, text := range problems.All() {
			note(id, text)
		}
	}
	for _, s := range l.in.Shortfalls.All() {
		note(s.Owner, s.Problem)
	}
	for id, text := range table.Barred() {
		note(id, "one of its ports is not served: "+text)
	}
	for _, c := range table.Clashes() {
		note(c.Loser.Owner, fmt.Sprintf("%s is not served, since the older %s has it", c.Loser.Frontend, table.Title(c.Holder.Owner)))
	}
	if hidden := l.hiddenListeners(); len(hidden) > 0 {
		processes := kernel.Processes(slices.Collect(maps.Keys(hidden)))
		for listener, route := range hidden {
			note(route.Owner, fmt.Sprintf("its port %d/%s takes the traffic of %s, which listens there",
				listener.Addr.Port(), listener.Protocol, processes[listener]))
		}
	}
	told := l.notices.Last()
	for notice, owner := range owners {
		if _, old := slices.BinarySearch(told, notice); !old {
			l.log.Warn("service routing falls short", "problem", notice)
			l.in.Warn(owner, notice)
		}
	}
	l.notices.Set(slices.Sorted(maps.Keys(owners)))
	return nil
}

// hiddenListeners returns the node's sockets whose connections a service takes, each with that route.
func (l *Lister) hiddenListeners() map[kernel.Listener]*svc.Route {
	if !l.in.Frontends.HasExposed() {
		return nil
	}
	hidden := map[kernel.Listener]*svc.Route{}
	addrs := append(slices.Clip(l.in.Self.Last().Addrs), frontends.Loopback)
	for _, listener := range kernel.Listeners() {
		for _, addr := range addrs {
			f := svc.Frontend{Addr: netip.AddrPortFrom(addr, listener.Addr.Port()), Protocol: listener.Protocol}
			route := l.in.Frontends.Lookup(f)
			if route != nil && route.Kind != svc.ClusterIP && route.Kind != svc.HostPort && listener.Answers(f) && !route.Serves(f.Addr) {
				hidden[listener] = route
				break
			}
		}
	}
	return hidden
}
