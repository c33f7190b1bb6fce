// Package looptest runs components in a testing/synctest bubble.
package looptest

import (
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"twill/internal/reconcile/loop"
)

// Run runs a scenario as a subtest, in a bubble of its own and with an Env that logs nothing.
func Run(t *testing.T, name string, scenario func(*testing.T, *loop.Env)) {
	t.Helper()
	t.Run(name, func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) { scenario(t, loop.NewEnv(slog.New(slog.DiscardHandler))) })
	})
}

// Start runs a component until the test ends, and returns it once it is idle.
func Start[C loop.Component](t *testing.T, c C) C {
	done := make(chan error, 1)
	go func() { done <- c.Run(t.Context()) }()
	t.Cleanup(func() {
		if err := <-done; err != nil {
			t.Errorf("the component failed: %v", err)
		}
	})
	synctest.Wait()
	return c
}

// Pass lets some time pass, and returns once every component is idle.
func Pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

// Want ends the test unless a value is as it should be.
func Want[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}
