package loop_test

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"twill/internal/reconcile/loop"
	"twill/internal/reconcile/loop/looptest"
	"twill/internal/reconcile/publish"
	"twill/internal/reconcile/repair"
)

var errRefused = errors.New("refused")

// A counted loop counts its Syncs, each of which takes some time and fails for as long as failing is set.
type counted struct {
	*loop.Loop
	syncs   atomic.Int32
	failing atomic.Bool
}

func start(t *testing.T, env *loop.Env, o loop.Options, takes time.Duration) *counted {
	c := new(counted)
	o.Part = env.Health.Warning("test")
	o.Sync = func(context.Context) error {
		c.syncs.Add(1)
		time.Sleep(takes)
		if c.failing.Load() {
			return errRefused
		}
		return nil
	}
	c.Loop = env.New(o)
	return looptest.Start(t, c)
}

func TestLoop(t *testing.T) {
	looptest.Run(t, "changes during a Sync make one more", func(t *testing.T, env *loop.Env) {
		var input publish.Var[int]
		l := start(t, env, loop.Options{Inputs: []publish.Source{&input}}, time.Second)
		for i := range 10 {
			input.Set(i)
		}
		looptest.Pass(time.Hour)
		looptest.Want(t, "syncs", l.syncs.Load(), 2)
	})
	looptest.Run(t, "a failure is reported and retried with a back-off", func(t *testing.T, env *loop.Env) {
		l := start(t, env, loop.Options{}, 0)
		l.failing.Store(true)
		looptest.Want(t, "Flush", l.Flush(t.Context()), errRefused)
		looptest.Pass(time.Minute)
		looptest.Want(t, "30 to 70 tries", l.syncs.Load() >= 30 && l.syncs.Load() <= 70, true)
		looptest.Want(t, "problems", len(env.Health.Problems()), 1)
		l.failing.Store(false)
		looptest.Pass(2 * time.Second)
		looptest.Want(t, "problems afterwards", len(env.Health.Problems()), 0)
	})
	looptest.Run(t, "a stream of changes does not cut short the back-off of a repair", func(t *testing.T, env *loop.Env) {
		update := func(context.Context) (loop.Outcome, error) { return loop.NeedsRepair, nil }
		l := start(t, env, loop.Options{Update: update}, 0)
		l.failing.Store(true)
		for range 1000 {
			l.Wake()
			looptest.Pass(10 * time.Millisecond)
		}
		looptest.Want(t, "under 20 tries", l.syncs.Load() < 20, true)
	})
	looptest.Run(t, "a slow Sync is throttled", func(t *testing.T, env *loop.Env) {
		l := start(t, env, loop.Options{Throttle: 5}, time.Second)
		l.Wake()
		looptest.Pass(6*time.Second - 1)
		looptest.Want(t, "syncs", l.syncs.Load(), 1)
		looptest.Pass(1)
		looptest.Want(t, "syncs after the rest", l.syncs.Load(), 2)
	})
	looptest.Run(t, "a slow Sync stretches the period", func(t *testing.T, env *loop.Env) {
		l := start(t, env, loop.Options{Every: time.Second, Stretch: 9}, time.Second)
		looptest.Pass(35 * time.Second)
		looptest.Want(t, "syncs", l.syncs.Load(), 4)
	})
	looptest.Run(t, "a pause holds repairs but not changes", func(t *testing.T, env *loop.Env) {
		l := start(t, env, loop.Options{Repairs: true}, 0)
		env.Repairs.Pause(time.Hour)
		looptest.Want(t, "Flush", l.Flush(t.Context()), nil)
		l.Recheck()
		looptest.Pass(time.Minute)
		looptest.Want(t, "syncs", l.syncs.Load(), 2)
		env.Repairs.Pause(0)
		looptest.Pass(0)
		looptest.Want(t, "syncs after the pause", l.syncs.Load(), 3)
	})
	looptest.Run(t, "a fight holds back only its own object", func(t *testing.T, env *loop.Env) {
		var l *loop.Loop
		l = env.New(loop.Options{Every: 100 * time.Millisecond, Sync: func(context.Context) error {
			if !l.Witness(repair.Route, "fought over") && env.Repairs.Counts()[repair.File] == 0 {
				l.Witness(repair.File, "another")
			}
			return nil
		}})
		looptest.Start(t, l)
		looptest.Pass(2500 * time.Millisecond)
		looptest.Want(t, "repairs of the route", env.Repairs.Counts()[repair.Route], 20)
		looptest.Want(t, "repairs of the file", env.Repairs.Counts()[repair.File], 1)
	})
	looptest.Run(t, "Flush and Alive wait for a pass, but no longer than their callers", func(t *testing.T, env *loop.Env) {
		l := start(t, env, loop.Options{}, time.Minute)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		looptest.Want(t, "Alive", env.Alive(ctx), context.DeadlineExceeded)
		looptest.Want(t, "Flush", l.Flush(ctx), context.DeadlineExceeded)
		looptest.Want(t, "a patient Flush", l.Flush(t.Context()), nil)
		looptest.Want(t, "syncs", l.syncs.Load(), 2)
		looptest.Want(t, "a patient Alive", env.Alive(t.Context()), nil)
	})
}

func TestTask(t *testing.T) {
	for name, c := range map[string]struct {
		result      error
		least, most int32
		problems    int
	}{
		"one that fails is retried with a back-off": {errRefused, 30, 70, 1},
		"one that lacks an input waits for it":      {loop.ErrWaiting, 1, 1, 0},
		"one that runs is left alone":               {nil, 1, 1, 0},
	} {
		looptest.Run(t, name, func(t *testing.T, env *loop.Env) {
			var starts atomic.Int32
			var input publish.Signal
			looptest.Start(t, loop.NewTask(env.Health.Warning("test"), func(ctx context.Context) error {
				starts.Add(1)
				if c.result == nil {
					<-ctx.Done()
				}
				return c.result
			}, &input))
			looptest.Pass(time.Minute)
			n := starts.Load()
			looptest.Want(t, fmt.Sprint(n, " starts are in range"), n >= c.least && n <= c.most, true)
			looptest.Want(t, "problems", len(env.Health.Problems()), c.problems)
			input.Raise()
			looptest.Pass(0)
			looptest.Want(t, "starts after a change", starts.Load(), n+1)
		})
	}
}
