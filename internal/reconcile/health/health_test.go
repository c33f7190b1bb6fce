package health_test

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"twill/internal/reconcile/health"
	"twill/internal/reconcile/loop"
	"twill/internal/reconcile/loop/looptest"
)

func TestBoard(t *testing.T) {
	looptest.Run(t, "a blocking problem outranks a task, and a warning blocks nothing", func(t *testing.T, env *loop.Env) {
		board := env.Health
		task := board.Add(health.Spec{Task: "loading"})
		blocking := board.Add(health.Spec{Blocking: true})
		board.Warning("other").Set(errors.New("odd"))
		looptest.Want(t, "at first", *board.Obstacle(), health.Obstacle{Reason: "the daemon is loading", Starting: true})
		blocking.Set(errors.New("broken"))
		looptest.Want(t, "when broken", *board.Obstacle(), health.Obstacle{Reason: "broken"})
		looptest.Want(t, "the first part's causes are ready", task.CausesReady(), true)
		looptest.Want(t, "the second part's causes are ready", blocking.CausesReady(), false)
		task.Set(nil)
		blocking.Set(nil)
		looptest.Want(t, "at last", board.Obstacle(), nil)
	})
	looptest.Run(t, "what blocks is listed first, and each message once", func(t *testing.T, env *loop.Env) {
		env.Health.Warning("a").Set(errors.New("odd"))
		env.Health.Warning("b").Set(errors.New("broken"))
		env.Health.Add(health.Spec{Name: "c", Blocking: true}).Set(errors.New("broken"))
		looptest.Want(t, "problems", fmt.Sprint(env.Health.Problems()), "[{c broken true} {a odd false}]")
	})
	looptest.Run(t, "a problem that is repeated keeps its age", func(t *testing.T, env *loop.Env) {
		part := env.Health.Warning("a")
		for range 2 {
			part.Set(errors.New("odd"))
			looptest.Pass(time.Second)
		}
		looptest.Want(t, "failing for 2s", part.FailingFor(2*time.Second), true)
		looptest.Want(t, "failing for 3s", part.FailingFor(3*time.Second), false)
	})
}
