// Package firewalls does what twill must do to other programs' rules: it lets pod traffic through their forward
// chains, and removes the rules of flannel, kube-proxy and portmap once its own do their work.
package firewalls

import (
	"context"
	"log/slog"
	"time"

	"twill/daemon/internal/routing"
	"twill/internal/linux/kernel"
	"twill/internal/netfilter/foreign"
	"twill/internal/node/layout"
	"twill/internal/node/pods"
	"twill/internal/reconcile/health"
	"twill/internal/reconcile/loop"
	"twill/internal/reconcile/publish"
)

// Inputs is what the keeper reads.
type Inputs struct {
	// Plan is the one that the kernel has been given.
	Plan          *publish.Value[routing.Plan]
	OthersChanged publish.Source
	Pods          *publish.Map[string, pods.Record]
	// ForwardRules is false where the operator lets pod traffic through, and twill only takes its rules out.
	ForwardRules bool
}

// A Keeper keeps twill's rules in other programs' chains. A failure is a warning, but no pod starts before it has tried.
type Keeper struct {
	in                        Inputs
	log                       *slog.Logger
	forward, legacy, eviction *loop.Loop
	// unreadable reports a legacy iptables that may hold rules which cannot be removed.
	unreadable *health.Part
}

// New returns one that changes nothing until it is run.
func New(env *loop.Env, in Inputs) *Keeper {
	k := &Keeper{in: in, log: env.Log, unreadable: env.Health.Warning("services")}
	newLoop := func(name string, every time.Duration, sync func(context.Context, routing.Plan) error) *loop.Loop {
		return env.New(loop.Options{
			Name:   name,
			Part:   env.Health.Add(health.Spec{Name: "services", Task: "adjusting other programs' firewall rules"}),
			Inputs: []publish.Source{in.Plan},
			Sync: func(ctx context.Context) error {
				if plan, programmed := in.Plan.Get(); programmed {
					return sync(ctx, plan)
				}
				return loop.ErrWaiting
			},
			Every:   every,
			Repairs: true,
		})
	}
	k.forward = newLoop("forward-rules", 0, func(_ context.Context, plan routing.Plan) error {
		return foreign.OpenForwarding(plan.Rules.Networks, plan.Rules.Marks.Admit, in.ForwardRules)
	})
	in.OthersChanged.Notify(k.forward.Recheck)
	// Legacy iptables announces no change.
	var legacyInterval time.Duration
	if in.ForwardRules {
		legacyInterval = 2 * time.Second
	}
	k.legacy = newLoop("legacy-rules", legacyInterval, func(_ context.Context, plan routing.Plan) error {
		return foreign.OpenLegacyForwarding(plan.Rules.Networks, plan.Rules.Marks.Admit, in.ForwardRules)
	})
	k.eviction = newLoop("eviction", 0, k.evict)
	return k
}

// Run works until the context ends.
func (k *Keeper) Run(ctx context.Context) error {
	return loop.RunAll(ctx, k.forward.Run, k.legacy.Run, k.eviction.Run)
}

// evict removes the predecessors' rules. What twill is told not to do stays theirs.
func (k *Keeper) evict(ctx context.Context, plan routing.Plan) error {
	k.unreadable.Set(plan.Found.Legacy)
	p := foreign.Predecessors{
		KubeProxy:         plan.ReplacesKubeProxy,
		FlannelMasquerade: plan.Rules.Masquerade,
		FlannelForward:    k.in.ForwardRules,
	}
	for _, record := range k.in.Pods.All() {
		if len(record.HostPorts) > 0 {
			p.Portmap = append(p.Portmap, record.ContainerID)
		}
	}
	if !p.KubeProxy && !plan.Found.Flannel && len(p.Portmap) == 0 {
		return nil
	}
	// Flannel's rules let pod traffic through a chain that drops, until ours do. Those loops report their own failures.
	_, _ = k.forward.Flush(ctx), k.legacy.Flush(ctx)
	found, err := foreign.Evict(p)
	if found && err == nil {
		k.log.Info("the rules that twill replaces are removed", "kubeProxy", p.KubeProxy, "flannel", plan.Found.Flannel)
	}
	if p.KubeProxy && err == nil {
		err = kernel.DeleteLink(layout.KubeIPVS)
	}
	return err
}
