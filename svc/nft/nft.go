// Package nft routes services with nftables alone. Conntrack carries each connection once it is
// translated, so open ones outlast any change.
package nft

import (
	"fmt"
	"net/netip"
	"time"

	"twill/internal/netfilter/firewall"
	"twill/svc"
)

// Engine implements svc.Engine.
type Engine struct{ firewall *firewall.Firewall }

// New adds the engine's table to a firewall, and changes nothing.
func New(f *firewall.Firewall) *Engine {
	f.AddDNAT("nftables", func(r *svc.Route) firewall.Translation {
		if r.Kind == svc.HostPort {
			return firewall.Translation{}
		}
		return firewall.Translation{Targets: r.Targets, Inside: r.Inside, Hash: scheduler(r) == svc.SourceHash, Affinity: true}
	})
	return &Engine{f}
}

// Bare returns an engine that adds no table, for a node that serves host ports alone.
func Bare(f *firewall.Firewall) *Engine { return &Engine{f} }

// scheduler returns the nearest that the engine has to a route's. There is no round robin, since
// a counter belongs to a rule, and a rule serves many services.
func scheduler(r *svc.Route) svc.Scheduler {
	if r.Scheduler == svc.SourceHash || r.Scheduler == svc.Maglev {
		return svc.SourceHash
	}
	return svc.Random
}

// Sync makes the kernel hold exactly these routes.
func (e *Engine) Sync(routes []*svc.Route) error { return e.firewall.Sync(routes) }

// Update replaces the routes in gone by those in come.
func (e *Engine) Update(gone, come []*svc.Route) error { return e.firewall.Update(gone, come) }

// Recover reads the routes back from the engine's table. A bare engine has none. See svc.Recoverer.
func (e *Engine) Recover() ([]*svc.Route, error) { return e.firewall.Recover(nil) }

// Tend has nothing to do.
func (*Engine) Tend(time.Time) error { return nil }

// Shortfall reports a scheduler that the engine lacks.
func (*Engine) Shortfall(r *svc.Route) error {
	if used := scheduler(r); r.Scheduler != svc.DefaultScheduler && r.Scheduler != used {
		return fmt.Errorf("the nftables engine has no scheduler %s, and uses %s", r.Scheduler, used)
	}
	return nil
}

// Repliers returns the route's endpoints.
func (*Engine) Repliers(r *svc.Route) []netip.AddrPort { return r.Serving }

// Close has nothing to do.
func (*Engine) Close() {}
