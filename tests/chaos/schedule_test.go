package chaos

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"time"

	"twill/internal/lab/labtest"
)

// A kind is a kind of fault.
type kind string

const (
	kill         kind = "kill the daemon"
	reboot       kind = "reboot"
	cutFromStore kind = "cut off from the store"
	unplug       kind = "unplug"
	tamper       kind = "tamper"
	restartStore kind = "restart the store"
)

// A fault is one kind, done to a node for a time.
type fault struct {
	kind   kind
	node   int
	length time.Duration
	damage labtest.Damage
}

func (f fault) String() string {
	if f.kind == restartStore {
		return fmt.Sprintf("%s after %s", f.kind, f.length)
	}
	return strings.TrimSuffix(fmt.Sprintf("node-%d: %s for %s: %s", f.node+1, f.kind, f.length, f.damage.Name), ": ")
}

// veteran is the node whose daemon is never ended, so that a leak in it adds up.
const veteran = 0

// draw returns the faults of one step, which strike at once. They depend on the seed alone.
func draw(random *rand.Rand, damages []labtest.Damage) (faults []fault) {
	kinds := []kind{kill, kill, reboot, cutFromStore, unplug, tamper, tamper, tamper, restartStore}
	for _, node := range random.Perm(nodes)[:1+random.IntN(2)] {
		f := fault{kind: kinds[random.IntN(len(kinds))], node: node, length: time.Duration(random.IntN(30)) * 100 * time.Millisecond}
		if node == veteran && (f.kind == kill || f.kind == reboot) || f.kind == restartStore && len(faults) > 0 {
			f.kind = tamper
		}
		if f.kind == tamper {
			f.length, f.damage = 0, damages[random.IntN(len(damages))]
		}
		faults = append(faults, f)
	}
	return faults
}
