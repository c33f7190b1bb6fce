package userspace

import (
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"twill/svc"
)

// A pool is the proxy's state for one frontend.
type pool struct {
	protocol svc.Protocol
	// socket is where the firewall sends the frontend's packets. For UDP it is datagrams' address.
	socket    netip.AddrPort
	datagrams *net.UDPConn

	mu    sync.Mutex
	route *svc.Route
	// credit holds the turns of outside and of inside clients.
	credit  [2][]int
	clients map[netip.Addr]memory
	flows   map[*flow]bool
}

// A memory is the endpoint that a client with affinity last had.
type memory struct {
	endpoint netip.AddrPort
	until    time.Time
}

// A flow is one client's connection to an endpoint.
type flow struct {
	client, endpoint netip.AddrPort
	end              func()
	// deadline is set once the endpoint has stopped serving.
	deadline time.Time
}

func newPool(r *svc.Route) *pool {
	return &pool{protocol: r.Frontend.Protocol, route: r, clients: map[netip.Addr]memory{}, flows: map[*flow]bool{}}
}

func (p *pool) closeSocket() {
	if p.datagrams != nil {
		_ = p.datagrams.Close() // Only a second close fails.
	}
}

// follow takes in a new route. UDP flows to an endpoint that has left it end now, and TCP
// connections at the deadline.
func (p *pool) follow(r *svc.Route, deadline time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !slices.Equal(p.route.Targets, r.Targets) || !slices.Equal(p.route.Inside, r.Inside) {
		p.credit = [2][]int{}
	}
	p.route = r
	for f := range p.flows {
		switch {
		case r.Serves(f.endpoint):
			f.deadline = time.Time{}
		case p.protocol == svc.UDP:
			f.end()
		case f.deadline.IsZero():
			f.deadline = deadline
		}
	}
}

// pick returns a client's targets, and the index of the one to try first: the one that it last
// had, or the next of a weighted round robin that spreads each target's turns evenly.
func (p *pool) pick(client netip.Addr, inside bool) (first int, targets []svc.Target) {
	p.mu.Lock()
	defer p.mu.Unlock()
	targets, credit := p.route.Targets, &p.credit[0]
	if inside && len(p.route.Inside) > 0 {
		targets, credit = p.route.Inside, &p.credit[1]
	}
	if len(targets) == 0 {
		return 0, nil
	}
	if m := p.clients[client]; p.route.AffinitySeconds > 0 && time.Now().Before(m.until) {
		if i := slices.IndexFunc(targets, func(t svc.Target) bool { return t.Addr == m.endpoint }); i >= 0 {
			return i, targets
		}
	}
	if *credit == nil {
		*credit = make([]int, len(targets))
	}
	total := 0
	for i, t := range targets {
		weight := int(t.Weight)
		if p.route.Scheduler == svc.RoundRobin {
			weight = 1
		}
		total += weight
		if (*credit)[i] += weight; (*credit)[i] > (*credit)[first] {
			first = i
		}
	}
	(*credit)[first] -= total
	return first, targets
}

// track notes a client's flow until the returned function is called.
func (p *pool) track(client, endpoint netip.AddrPort, end func()) (untrack func()) {
	f := &flow{client: client, endpoint: endpoint, end: end}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.flows[f] = true
	if seconds := p.route.AffinitySeconds; seconds > 0 {
		p.clients[client.Addr()] = memory{endpoint, time.Now().Add(time.Duration(seconds) * time.Second)}
	}
	if p.protocol == svc.UDP && !p.route.Serves(endpoint) {
		end() // It left while the flow was being made.
	}
	return func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.flows, f)
	}
}

// expire ends what is overdue, and reports whether anything else may come to be.
func (p *pool) expire(now time.Time) (pending bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for client, m := range p.clients {
		if now.After(m.until) {
			delete(p.clients, client)
		}
	}
	for f := range p.flows {
		if !f.deadline.IsZero() {
			if pending = true; now.After(f.deadline) {
				f.end()
			}
		}
	}
	return pending || p.route.AffinitySeconds > 0 || len(p.clients) > 0
}
