package ipvs

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"twill/svc"
)

// Recover reads the routes back from IPVS and nftables. See svc.Recoverer.
//
// Where nftables has lost a frontend, its virtual server alone gives the route, if the journal has it. One with
// source ranges is then left out, since it would be open to everyone.
func (e *Engine) Recover() ([]*svc.Route, error) {
	record := &journal{path: e.journal.path}
	if err := record.load(); err != nil {
		return nil, err
	}
	servers, err := e.readServers()
	if err != nil {
		return nil, err
	}
	routes, err := e.firewall.Recover(func(r *svc.Route) {
		s := servers[r.Frontend]
		if s != nil && (record.ours[r.Frontend] || r.Kind == svc.ClusterIP) {
			s.describe(r)
		}
		if refusesFragments(r) && !r.KeepSource {
			r.Inside = nil // It is the engine's own exception, and no part of the route.
		}
	})
	if err != nil {
		return nil, err
	}
	for _, r := range routes {
		delete(servers, r.Frontend)
	}
	for frontend, s := range servers {
		if record.ours[frontend] && e.firewall.HasFamily(frontend.Addr.Addr()) {
			r := &svc.Route{Frontend: frontend}
			e.firewall.Guess(r)
			s.describe(r)
			routes = append(routes, r)
		}
	}
	routes = slices.DeleteFunc(routes, func(r *svc.Route) bool {
		return record.restricted[r.Frontend] && len(r.SourceRanges) == 0
	})
	slices.SortFunc(routes, func(a, b *svc.Route) int { return a.Frontend.Compare(b.Frontend) })
	return routes, nil
}

// readServers returns every program's virtual servers.
func (e *Engine) readServers() (map[svc.Frontend]*server, error) {
	services, err := e.kernel.GetServices()
	if err != nil {
		return nil, fmt.Errorf("list the IPVS services: %w", err)
	}
	servers := map[svc.Frontend]*server{}
	for _, service := range services {
		frontend, ok := frontendOf(service)
		if !ok {
			continue
		}
		if servers[frontend], err = e.readServer(frontend, service); err != nil {
			return nil, err
		}
	}
	return servers, nil
}

// describe adds to a route what its virtual server says.
func (s *server) describe(r *svc.Route) {
	for _, at := range slices.SortedFunc(maps.Keys(s.weights), netip.AddrPort.Compare) {
		r.Serving = append(r.Serving, at)
		if weight := s.weights[at]; weight > 0 {
			r.Targets = append(r.Targets, svc.Target{Addr: at, Weight: weight})
		}
	}
	slices.SortFunc(r.Serving, netip.AddrPort.Compare)
	r.Serving = slices.Compact(r.Serving)
	if s.settings.flags&flagPersistent != 0 {
		r.AffinitySeconds = s.settings.timeout
	}
	// The engine's default also stands in for any scheduler that the kernel lacks.
	var scheduler svc.Scheduler
	if scheduler.UnmarshalText([]byte(s.settings.scheduler)) == nil && scheduler != svc.WeightedRoundRobin {
		r.Scheduler = scheduler
	}
}
