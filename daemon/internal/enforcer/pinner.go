package enforcer

import (
	"context"
	"maps"
	"slices"
	"time"

	"twill/internal/node/pods"
	"twill/internal/reconcile/loop"
	"twill/internal/reconcile/publish"
)

// newPinner returns the loop that ties each pod's MAC to its port while policy is enforced. A new pod's is tied as it
// starts. The kernel tells of no change to a MAC inside a pod, so the loop looks again from time to time.
func newPinner(env *loop.Env, kernel Kernel, active *publish.Value[bool], running *publish.Map[string, pods.Record]) *loop.Loop {
	var l *loop.Loop
	l = env.New(loop.Options{
		Name:    "policy-macs",
		Part:    env.Health.Warning("policy"),
		Inputs:  []publish.Source{active},
		Repairs: true,
		Sync: func(context.Context) error {
			switch on, known := active.Get(); {
			case !known:
				return loop.ErrWaiting
			case !on:
				return kernel.Unpin()
			}
			l.RecheckIn(5 * time.Second)
			return kernel.Pin(slices.Collect(maps.Keys(running.All())))
		},
	})
	return l
}
