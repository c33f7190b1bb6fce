// Package wake lets events wake a loop without waiting for it.
package wake

// A Signal wakes the loop that receives from it. Raising it again before the loop has looked adds nothing.
type Signal chan struct{}

// New returns a signal that is not raised.
func New() Signal { return make(Signal, 1) }

// Raise never blocks.
func (s Signal) Raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// Lower keeps a loop from being woken by its own doing.
func (s Signal) Lower() {
	select {
	case <-s:
	default:
	}
}
