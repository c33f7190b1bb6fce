// Package unwind keeps a panic from becoming a hang.
package unwind

import "sync"

// Wait is deferred in place of wg.Wait. After a panic nothing tells the goroutines to end, so it does not wait:
// the process dies with its trace and is restarted, instead of living on without one of its loops.
func Wait(wg *sync.WaitGroup) {
	if cause := recover(); cause != nil {
		panic(cause)
	}
	wg.Wait()
}
