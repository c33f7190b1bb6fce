package frontends

import (
	"fmt"
	"maps"
	"slices"

	"twill/svc"
)

// A Reservation keeps a frontend for twill itself.
type Reservation struct {
	For string
	// Yields says that twill needs only this address, so that a port which is asked for on all of the node's simply
	// leaves it out.
	Yields bool
}

// AwaitReservations has the table count as unfilled until Reserve is called.
func (t *Table) AwaitReservations() { t.edit(func() { t.reserved = nil }) }

// Reserve replaces the reservations. No route is in force at a reserved frontend, but for a cluster IP.
func (t *Table) Reserve(all map[svc.Frontend]Reservation) {
	t.mu.RLock()
	same := t.reserved != nil && maps.Equal(t.reserved, all)
	t.mu.RUnlock()
	if same {
		return
	}
	t.edit(func() {
		t.reserved = all
		for _, c := range slices.Collect(maps.Values(t.exposed)) {
			t.setLocked(c)
		}
		for _, r := range t.adopted {
			if t.isBarredLocked(r) {
				t.releaseLocked(r)
			}
		}
	})
}

// IsReserved reports whether twill keeps a frontend for itself.
func (t *Table) IsReserved(f svc.Frontend) bool {
	t.mu.RLock()
	defer t.mu.RUnlock()
	_, reserved := t.reserved[f]
	return reserved
}

func (t *Table) isBarredLocked(r *svc.Route) bool {
	_, reserved := t.reserved[r.Frontend]
	return reserved && r.Kind != svc.ClusterIP
}

// permitLocked returns those of a claim's routes that take no port of twill's, and notes the others that matter.
func (t *Table) permitLocked(c Claim) []*svc.Route {
	delete(t.barred, c.Owner)
	if !slices.ContainsFunc(c.Routes, t.isBarredLocked) {
		return c.Routes
	}
	permitted := slices.DeleteFunc(slices.Clone(c.Routes), t.isBarredLocked)
	for _, r := range c.Routes {
		if !t.isBarredLocked(r) {
			continue
		}
		reservation := t.reserved[r.Frontend]
		servedElsewhere := slices.ContainsFunc(permitted, func(other *svc.Route) bool {
			f := other.Frontend
			return other.Kind == r.Kind && f.Addr.Port() == r.Frontend.Addr.Port() && f.Protocol == r.Frontend.Protocol
		})
		if !reservation.Yields || !servedElsewhere {
			t.barred[c.Owner] = fmt.Sprintf("%s is needed for %s; choose another port", r.Frontend, reservation.For)
			break
		}
	}
	return permitted
}

// Barred says, of each owner that asks for a port of twill's, which that is.
func (t *Table) Barred() map[svc.ID]string {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return maps.Clone(t.barred)
}
