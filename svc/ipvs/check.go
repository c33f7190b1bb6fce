package ipvs

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"twill/internal/reconcile/repair"
)

// checksPerRound is how many calls a round of the check is spread over, at the least.
const checksPerRound = 3

// Check compares the next few virtual servers with the kernel's, for at most some time, since IPVS
// announces no change. It reports whether it found one changed, which a Sync puts right.
func (e *Engine) Check(budget time.Duration, witness repair.Witness) (changed bool) {
	if len(e.unchecked) == 0 {
		e.unchecked = slices.Collect(maps.Keys(e.servers))
		if timeouts, err := e.kernel.GetConfig(); err == nil && timeouts.TimeoutTCP < idleTimeout {
			witness(repair.IPVS, "timeouts")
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
		if s := e.servers[frontend]; s != nil && !e.intact(s) {
			witness(repair.IPVS, frontend.String())
			return true
		}
	}
	return false
}

func (e *Engine) intact(s *server) bool {
	service, err := e.kernel.GetService(toService(s.frontend, settings{}))
	if err != nil {
		return false
	}
	have, err := e.readServer(s.frontend, service)
	return err == nil && have.settings == s.settings && maps.Equal(have.weights, s.weights)
}

// KeepPolicy puts the policy routes and rules right.
func (e *Engine) KeepPolicy(witness repair.Witness) error {
	return syncPolicy(e.config.Subnets, e.config.Marks, witness)
}

// Trouble says why the record of which virtual servers are twill's is not on the disk, or returns nil.
func (e *Engine) Trouble() error {
	if err := e.journal.failure; err != nil {
		return fmt.Errorf("note twill's IPVS services: %w; make room, or after a restart the newest node ports will seem another program's", err)
	}
	return nil
}
