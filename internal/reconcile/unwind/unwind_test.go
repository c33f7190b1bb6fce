package unwind

import (
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

func TestWaitsUnlessThereIsAPanic(t *testing.T) {
	for cause, want := range map[string]time.Duration{"": time.Hour, "a fault": 0} {
		synctest.Test(t, func(t *testing.T) {
			var wg sync.WaitGroup
			start := time.Now()
			defer func() {
				if got, _ := recover().(string); got != cause || time.Since(start) != want {
					t.Errorf("%q came through after %s, want %q after %s", got, time.Since(start), cause, want)
				}
				wg.Wait()
			}()
			defer Wait(&wg)
			if wg.Go(func() { time.Sleep(time.Hour) }); cause != "" {
				panic(cause)
			}
		})
	}
}
