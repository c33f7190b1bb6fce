package routing

import (
	"fmt"
	"slices"

	"twill/internal/ipmath"
	"twill/svc"
)

// absorb takes news of the services into the table.
func (r *Router) absorb(u svc.Update) {
	if !u.Full && !r.loaded {
		r.recallSaved()
	}
	if u.Full {
		r.loaded = true
		clear(r.notices.invalid)
		r.recallInvalid(u.Invalid)
		present := make(map[svc.ID]bool, len(u.Put))
		for i := range u.Put {
			present[u.Put[i].ID()] = true
		}
		for id := range r.services {
			if !present[id] && u.Invalid[id] == nil {
				r.deleteService(id)
			}
		}
	}
	for _, id := range u.Deleted {
		r.deleteService(id)
	}
	for i := range u.Put {
		s := u.Put[i] // A copy, so that one service does not keep a whole list alive.
		delete(r.notices.invalid, s.ID())
		r.putService(&s)
	}
	for id, err := range u.Invalid {
		r.notices.invalid[id] = fmt.Errorf("it cannot be read, so its last good version stays in force: %w", err)
	}
	r.notices.dirty, r.saver.dirty = true, true
}

func (r *Router) putService(s *svc.Service) {
	r.setRoutes(s)
	r.checks.set(s.ID(), s)
	r.config.Announce(s.ID(), s.ClusterIPs)
}

func (r *Router) setRoutes(s *svc.Service) {
	id, node := s.ID(), r.node.Load()
	r.services[id] = s
	routes := slices.DeleteFunc(s.Routes(*node), func(route *svc.Route) bool {
		addr := route.Frontend.Addr.Addr()
		return !slices.ContainsFunc(node.Subnets, ipmath.Default(addr).Overlaps)
	})
	r.table.Set(id, s.Created, routes)
}

func (r *Router) deleteService(id svc.ID) {
	delete(r.services, id)
	delete(r.notices.invalid, id)
	r.table.Remove(id)
	r.checks.set(id, nil)
	r.config.Announce(id, nil)
}

// recallSaved fills the table from the disk, once, for a store that cannot be reached. Even while
// the kernel is left as it is, the health-check ports need the services.
func (r *Router) recallSaved() {
	if r.recalled {
		return
	}
	for _, s := range r.saver.load(r.config.Log) {
		r.putService(&s)
	}
	r.recalled = true
	r.config.Log.Info("using the saved services until the store answers", "services", len(r.services))
}

// recallInvalid finds the last good version of services that went bad while no daemon ran.
func (r *Router) recallInvalid(invalid map[svc.ID]error) {
	if len(invalid) == 0 || len(r.services) > 0 {
		return
	}
	for _, s := range r.saver.load(r.config.Log) {
		if invalid[s.ID()] != nil {
			r.putService(&s)
		}
	}
}
