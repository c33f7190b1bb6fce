// Package links passes the kernel's news of links, addresses, routes and neighbours to the components.
package links

import (
	"context"
	"time"

	"twill/internal/linux/kernel"
	"twill/internal/reconcile/loop"
)

// Settle lets a burst of events, such as an address being replaced, end before it is judged.
const Settle = 20 * time.Millisecond

// Events is the node's one subscription to the kernel.
type Events struct {
	task    *loop.Task
	readers []func(kernel.Event)
}

// New returns one that hears nothing until it is run.
func New(env *loop.Env) *Events {
	e, part := new(Events), env.Health.Warning("events")
	e.task = loop.NewTask(part, func(ctx context.Context) error {
		return kernel.Watch(ctx, func(event kernel.Event) {
			if event.Subject == kernel.Anything {
				part.Set(nil) // Each watch begins with that.
			}
			for _, tell := range e.readers {
				tell(event)
			}
		})
	})
	return e
}

// Subscribe has tell hear every event. It must not block, and must be added before Run.
func (e *Events) Subscribe(tell func(kernel.Event)) { e.readers = append(e.readers, tell) }

// Recheck has a loop compare afresh after the events that concern it, and after any that were lost.
func (e *Events) Recheck(l *loop.Loop, concerns func(kernel.Event) bool) {
	e.Subscribe(func(event kernel.Event) {
		if event.Subject == kernel.Anything || concerns(event) {
			l.RecheckIn(Settle)
		}
	})
}

// Run works until the context ends.
func (e *Events) Run(ctx context.Context) error { return e.task.Run(ctx) }
