package source

import (
	"os"
	"runtime/debug"
	"sync"

	"twill/internal/policy"
)

const (
	// manyPods is where the inventory becomes most of the daemon's memory.
	manyPods = 10_000
	// thriftyGCPercent takes the place of Go's 100, with which the heap grows to twice what is in use.
	thriftyGCPercent = 30
)

// collectSoonerAmongMany has the process collect its garbage more often once it knows many pods, unless GOGC is set.
func collectSoonerAmongMany(inventory *policy.Inventory) {
	if os.Getenv("GOGC") != "" {
		return
	}
	lower := sync.OnceFunc(func() { debug.SetGCPercent(thriftyGCPercent) })
	inventory.Pods.Notify(func() {
		if inventory.Pods.Len() >= manyPods {
			lower()
		}
	})
}
