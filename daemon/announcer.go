package daemon

import (
	"context"

	"twill/daemon/internal/lease"
	"twill/daemon/internal/routing"
	"twill/daemon/internal/source"
	"twill/internal/linux/watchdog"
	"twill/internal/reconcile/loop"
	"twill/internal/reconcile/publish"
)

// An announcer tells the log, systemd and the store when the node has become ready, and keeps systemd's watchdog
// quiet for as long as no loop is stuck.
type announcer struct {
	env   *loop.Env
	loop  *loop.Loop
	ready bool
}

func newAnnouncer(env *loop.Env, store source.Store, node *publish.Value[lease.Node], plan *publish.Value[routing.Plan]) *announcer {
	a := &announcer{env: env}
	a.loop = env.New(loop.Options{Name: "readiness", Inputs: []publish.Source{env.Health}, Sync: func(context.Context) error {
		n, known := node.Get()
		ready := known && env.Health.Obstacle() == nil
		if ready && !a.ready {
			env.Log.Info("ready",
				"subnets", n.Lease.Subnets(), "backend", n.Network.Backend.Type, "engine", plan.Last().Engine, "mtu", n.Backend.MTU())
			watchdog.Systemd.Ready()
			store.Ready()
		}
		a.ready = ready
		return nil
	}})
	return a
}

func (a *announcer) Run(ctx context.Context) error {
	return loop.RunAll(ctx, a.loop.Run, func(ctx context.Context) error {
		watchdog.Systemd.Watch(ctx, a.env.Alive)
		return nil
	})
}
