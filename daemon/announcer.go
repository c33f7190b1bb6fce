package daemon

import (
	"context"
	"time"

	"twill/daemon/internal/lease"
	"twill/daemon/internal/routing"
	"twill/daemon/internal/source"
	"twill/internal/linux/watchdog"
	"twill/internal/reconcile/loop"
	"twill/internal/reconcile/publish"
)

// bootPatience is how long a node that is not ready holds up the boot, and the runtimes that are ordered after it.
const bootPatience = 30 * time.Second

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
		defer time.AfterFunc(bootPatience, watchdog.Systemd.Ready).Stop()
		watchdog.Systemd.Watch(ctx, a.env.Alive)
		<-ctx.Done() // Without a watchdog, Watch returns at once.
		return nil
	})
}
