package loop

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"twill/internal/reconcile/health"
	"twill/internal/reconcile/repair"
)

// A Meter measures one loop.
type Meter interface {
	// Passed hears of each Sync, which is full, and of each Update that had work.
	Passed(full bool, took time.Duration, err error)
	// Applied hears how long a change of the inputs took to come into force.
	Applied(delay time.Duration)
}

// An Env is what all loops of a daemon share.
type Env struct {
	Log     *slog.Logger
	Health  *health.Board
	Repairs *repair.Keeper
	// Meter, if set, returns the meter for a loop's name.
	Meter func(name string) Meter

	mu    sync.Mutex
	loops []*Loop
}

// NewEnv returns one that measures nothing.
func NewEnv(log *slog.Logger) *Env {
	return &Env{Log: log, Health: health.NewBoard(log), Repairs: repair.NewKeeper(log)}
}

// Alive returns once each loop has ended the pass that it was in, so it does not return while one is stuck.
func (e *Env) Alive(ctx context.Context) error {
	e.mu.Lock()
	loops := e.loops
	e.mu.Unlock()
	for _, l := range loops {
		select {
		case l.busy <- struct{}{}:
			<-l.busy
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

// RunAll runs functions side by side until all have returned. The first error ends the others.
func RunAll(ctx context.Context, all ...func(context.Context) error) error {
	g, ctx := errgroup.WithContext(ctx)
	for _, run := range all {
		g.Go(func() error { return run(ctx) })
	}
	return g.Wait()
}

// A Component is a part of the daemon. Its Run returns when the context ends, and fails only if the daemon cannot go on.
type Component interface {
	Run(context.Context) error
}

// A Group is components that run side by side. The zero value is empty.
type Group struct{ runs []func(context.Context) error }

// Add puts a component in a group, and returns it.
func Add[C Component](g *Group, c C) C {
	g.runs = append(g.runs, c.Run)
	return c
}

// Run is RunAll for the components.
func (g *Group) Run(ctx context.Context) error { return RunAll(ctx, g.runs...) }

type noMeter struct{}

func (noMeter) Passed(bool, time.Duration, error) {}
func (noMeter) Applied(time.Duration)             {}
