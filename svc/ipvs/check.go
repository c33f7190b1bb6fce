package ipvs

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"twill/internal/reconcile/repair"
	"twill/svc"
)

// checksPerRound is how many calls a round of the check is spread over, at the least.
const checksPerRound = 3

// timeoutsName stands for IPVS's timeouts before a witness.
const timeoutsName = "timeouts"

// Check compares the next few virtual servers with the kernel's, for at most some time, since IPVS
// announces no change. It reports whether it found one changed that the witness allows a Sync to put right.
func (e *Engine) Check(budget time.Duration, witness repair.Witness) (changed bool) {
	if len(e.unchecked) == 0 {
		e.unchecked = slices.Collect(maps.Keys(e.servers))
		timeouts, err := e.kernel.GetConfig()
		if err == nil && timeouts.TimeoutTCP < idleTimeout && e.ask(witness, repair.IPVS, timeoutsName) {
			return true
		}
		if e.journal.failure != nil {
			e.journal.compact()
		}
	}
	deadline := time.Now().Add(budget)
	for left := len(e.servers)/checksPerRound + 1; left > 0 && len(e.unchecked) > 0 && time.Now().Before(deadline); left-- {
		frontend := e.unchecked[0]
		e.unchecked = e.unchecked[1:]
		s := e.servers[frontend]
		if s == nil || e.intact(s) {
			delete(e.held, frontend.String())
		} else if e.ask(witness, repair.IPVS, frontend.String()) {
			return true
		}
	}
	return false
}

// ask asks a witness about a repair, and remembers a refusal.
func (e *Engine) ask(witness repair.Witness, kind repair.Kind, name string) bool {
	if !witness.Allows(kind, name) {
		e.held[name] = true
		return false
	}
	delete(e.held, name)
	return true
}

// notHeld is the witness of a Sync.
func (e *Engine) notHeld(_ repair.Kind, name string) bool { return !e.held[name] }

func (e *Engine) isHeld(f svc.Frontend) bool { return len(e.held) > 0 && e.held[f.String()] }

func (e *Engine) intact(s *server) bool {
	service, err := e.kernel.GetService(toService(s.frontend, settings{}))
	if err != nil {
		return false
	}
	have, err := e.readServer(s.frontend, service)
	return err == nil && have.settings == s.settings && maps.Equal(have.weights, s.weights)
}

// KeepPolicy puts the policy routes and rules right, each as far as the witness allows.
func (e *Engine) KeepPolicy(witness repair.Witness) error {
	return e.policy.sync(func(kind repair.Kind, name string) bool {
		return e.ask(witness, kind, name)
	})
}

// Trouble says why the record of which virtual servers are twill's is not on the disk, or returns nil.
func (e *Engine) Trouble() error {
	if err := e.journal.failure; err != nil {
		return fmt.Errorf("note twill's IPVS services: %w; make room, or after a restart the newest node ports will seem another program's", err)
	}
	return nil
}
