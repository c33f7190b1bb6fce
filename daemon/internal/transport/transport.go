// Package transport makes the backend that a site calls for. It keeps the one that it has for as long as the
// backend's own settings and the uplinks stay as they are.
package transport

import (
	"context"
	"log/slog"
	"maps"
	"reflect"

	"twill/backend"
	"twill/daemon/internal/site"
	"twill/internal/node/backends"
	"twill/internal/node/state"
	"twill/internal/provision/takeover"
	"twill/internal/reconcile/health"
	"twill/internal/reconcile/loop"
	"twill/internal/reconcile/publish"
	"twill/internal/reconcile/repair"
	"twill/subnet"
)

// A Transport is a site with its backend, which has changed nothing yet.
type Transport struct {
	site.Site
	Backend backend.Backend
}

// Equal reports whether two transports have equal sites, and one and the same backend.
func (t Transport) Equal(other Transport) bool {
	return t.Backend == other.Backend && reflect.DeepEqual(t.Site, other.Site)
}

// Inputs is what the builder reads.
type Inputs struct {
	Site  *publish.Value[site.Site]
	State *state.Folder
}

// A Driver is whoever calls the backends' Sync. backend.Options describes the fields.
type Driver struct {
	Witness    repair.Witness
	Drifted    func()
	Incomplete func() bool
}

// A Builder publishes the node's transport.
type Builder struct {
	in        Inputs
	log       *slog.Logger
	loop      *loop.Loop
	driver    Driver
	transport publish.Var[Transport]
}

// New returns one that has no transport until it is run.
func New(env *loop.Env, in Inputs) *Builder {
	b := &Builder{in: in, log: env.Log}
	b.loop = env.New(loop.Options{
		Name:   "transport",
		Part:   env.Health.Add(health.Spec{Name: "node", Blocking: true}),
		Inputs: []publish.Source{in.Site},
		Sync:   b.build,
	})
	return b
}

// Transport is unknown while the site is.
func (b *Builder) Transport() *publish.Value[Transport] { return &b.transport.Value }

// DrivenBy must be called before Run.
func (b *Builder) DrivenBy(d Driver) { b.driver = d }

// Run works until the context ends.
func (b *Builder) Run(ctx context.Context) error { return b.loop.Run(ctx) }

func (b *Builder) build(context.Context) (err error) {
	s, known := b.in.Site.Get()
	if !known {
		b.transport.Withdraw()
		return loop.ErrWaiting
	}
	t := b.transport.Last()
	if t.Backend == nil || !sameBackend(t.Site, s) {
		t.Backend, err = backends.New(backend.Options{
			Network:      s.Network,
			Underlay:     s.Underlay,
			Previous:     PreviousLease(b.in.State),
			Log:          b.log,
			Witness:      b.driver.Witness,
			Drifted:      b.driver.Drifted,
			Incomplete:   b.driver.Incomplete,
			Paths:        b.in.State.Paths,
			CallerRoutes: true,
		})
		if err != nil {
			return err
		}
	}
	b.transport.Set(Transport{Site: s, Backend: t.Backend})
	return nil
}

func sameBackend(a, b site.Site) bool {
	one, other := a.Network.Backend, b.Network.Backend
	// The fast path works beside the backend, which does not know of it.
	one.FastPath = other.FastPath
	return one == other && maps.Equal(a.Underlay, b.Underlay)
}

// PreviousLease returns what the node last held: under twill, or else under flannel.
func PreviousLease(folder *state.Folder) subnet.Lease {
	if saved := folder.Saved(); saved.Served() {
		return saved.Lease
	}
	var l subnet.Lease
	for _, s := range takeover.ReadSubnetFile(folder.Paths.SubnetFile) {
		l.Blocks = append(l.Blocks, subnet.Block{Subnet: s})
	}
	return l
}
