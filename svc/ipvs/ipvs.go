// Package ipvs routes services with the kernel's IPVS, in NAT mode.
//
// No service address is bound to an interface. The firewall marks the packets of each frontend,
// and a policy route delivers them to the node, where IPVS takes them.
package ipvs

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"twill/internal/netfilter/firewall"
	"twill/svc"
)

// Config is what the engine is made from.
type Config struct {
	StateDir string
	// Subnets are the node's, one for each enabled family.
	Subnets []netip.Prefix
	Marks   firewall.Marks
	// DrainTimeout is how long a removed endpoint keeps its connections.
	DrainTimeout time.Duration
}

// Engine implements svc.Engine.
type Engine struct {
	config   Config
	firewall *firewall.Firewall
	kernel   api
	journal  *journal
	policy   *policy

	servers map[svc.Frontend]*server
	// draining holds the servers that have a destination of weight 0.
	draining map[*server]bool
	nextPoll time.Time
	// unchecked is the rest of the round that Check is on.
	unchecked []svc.Frontend
	// held holds the names of the damaged things whose repair a witness has refused. Sync leaves them alone.
	held map[string]bool
	// foreign holds the frontends at which another program has a virtual server.
	foreign map[svc.Frontend]bool
	// lacking holds the schedulers that the kernel has refused.
	lacking map[svc.Scheduler]bool
}

// New adds the engine's table to a firewall, and changes nothing.
func New(f *firewall.Firewall, c Config) (*Engine, error) {
	kernel, err := open()
	if err != nil {
		return nil, err
	}
	e := &Engine{
		config:   c,
		firewall: f,
		kernel:   kernel,
		journal:  newJournal(c.StateDir),
		policy:   &policy{subnets: c.Subnets, marks: c.Marks},
		servers:  map[svc.Frontend]*server{},
		held:     map[string]bool{},
	}
	f.AddIPVS(serves, exceptions)
	return e, nil
}

// serves reports whether a route has a virtual server. IPVS cannot send on from the loopback.
func serves(r *svc.Route) bool { return r.Kind != svc.HostPort && !r.Frontend.Addr.Addr().IsLoopback() }

// exceptions translates in nftables what IPVS cannot: a virtual server has one list of endpoints,
// and under a Local policy inside clients need another.
func exceptions(r *svc.Route) firewall.Translation {
	t := firewall.Translation{Inside: r.Inside, Affinity: true, Hash: r.Scheduler == svc.SourceHash || r.Scheduler == svc.Maglev}
	switch {
	case r.Kind == svc.HostPort:
	case !serves(r):
		t.Targets = r.Targets
	case len(t.Inside) == 0 && refusesFragments(r):
		t.Inside = r.Targets
	}
	return t
}

// refusesFragments reports a route on which IPVS would refuse a pod's large datagrams. The bridge
// joins IPv6 fragments for conntrack and then forgets their size, so IPVS finds the whole too big.
func refusesFragments(r *svc.Route) bool {
	return r.Frontend.Protocol == svc.UDP && r.Frontend.Addr.Addr().Is6()
}

// Sync makes the kernel hold exactly these routes, beside what is draining. It leaves alone what a witness has
// refused to have repaired, unless a route cannot be applied otherwise.
func (e *Engine) Sync(routes []*svc.Route) error {
	e.policy.recount(e.firewall.ServiceNetworks(), routes)
	if err := errors.Join(e.tune(), e.policy.sync(e.notHeld), e.load(routes)); err != nil {
		return err
	}
	var had []svc.Frontend
	for frontend := range e.servers {
		had = append(had, frontend)
	}
	if err := e.change(had, routes, func() error { return e.firewall.Sync(routes) }); err != nil {
		return err
	}
	e.journal.compact()
	return nil
}

// Update replaces the routes in gone by those in come.
func (e *Engine) Update(gone, come []*svc.Route) error {
	had := make([]svc.Frontend, len(gone))
	for i, r := range gone {
		had[i] = r.Frontend
	}
	// An address is routed before its packets are marked, and for as long as they are.
	if err := e.policy.add(come); err != nil {
		return err
	}
	if err := e.change(had, come, func() error { return e.firewall.Update(gone, come) }); err != nil {
		return err
	}
	return e.policy.remove(gone)
}

// change makes a virtual server before its packets are marked, and removes it after.
func (e *Engine) change(had []svc.Frontend, come []*svc.Route, mark func() error) error {
	wanted := make(map[svc.Frontend]bool, len(come))
	var served []*svc.Route
	for _, r := range come {
		wanted[r.Frontend] = serves(r)
		if serves(r) && !e.foreign[r.Frontend] {
			served = append(served, r)
		}
	}
	e.journal.add(served)
	var errs []error
	for _, r := range served {
		if err := e.put(r); err != nil {
			delete(e.held, r.Frontend.String()) // The Sync that follows must read this server.
			errs = append(errs, err)
		}
	}
	if err := mark(); err != nil {
		return err
	}
	for _, frontend := range had {
		if !wanted[frontend] {
			errs = append(errs, e.remove(frontend))
		}
	}
	return errors.Join(errs...)
}

// Shortfall reports a scheduler that the kernel lacks, or a frontend that another program has.
func (e *Engine) Shortfall(r *svc.Route) error {
	if e.foreign[r.Frontend] {
		return fmt.Errorf("another program has an IPVS service at %s, which is left alone; remove it there", r.Frontend)
	}
	if used := e.scheduler(r); r.Scheduler != svc.DefaultScheduler && r.Scheduler != used {
		err := fmt.Errorf("this kernel's IPVS has no scheduler %s, so %s is used", r.Scheduler, used)
		if e.lacking[r.Scheduler] {
			err = fmt.Errorf("%w; on the host, run `modprobe ip_vs_%s`, and restart the daemon", err, r.Scheduler)
		}
		return err
	}
	if t := exceptions(r); len(t.Inside)+len(t.Targets) > 0 && !t.Hash && r.Scheduler != svc.DefaultScheduler {
		return fmt.Errorf("at %s, the node and its pods are spread at random by weight, not by %s", r.Frontend, r.Scheduler)
	}
	return nil
}

// Repliers returns the route's endpoints: IPVS writes its choice into conntrack.
func (*Engine) Repliers(r *svc.Route) []netip.AddrPort { return r.Serving }

// Close leaves the virtual servers in the kernel.
func (e *Engine) Close() { e.kernel.Close() }

// Adopt makes some of another program's virtual servers ours, to keep or to remove.
func Adopt(stateDir string, theirs func(svc.Frontend) bool) error {
	kernel, err := open()
	if err != nil {
		return err
	}
	defer kernel.Close()
	services, err := kernel.GetServices()
	if err != nil {
		return fmt.Errorf("list the IPVS services: %w", err)
	}
	var adopted []*svc.Route
	for _, service := range services {
		if frontend, ok := frontendOf(service); ok && theirs(frontend) {
			adopted = append(adopted, &svc.Route{Frontend: frontend})
		}
	}
	j := newJournal(stateDir)
	if err := j.load(); err != nil {
		return err
	}
	j.add(slices.DeleteFunc(adopted, func(r *svc.Route) bool { return j.ours[r.Frontend] }))
	return j.failure
}

// Remove deletes the virtual servers and policy routes of a node that no longer uses the engine.
func Remove(stateDir string) error {
	j := newJournal(stateDir)
	if err := j.load(); err != nil {
		return err
	}
	if len(j.ours) > 0 {
		kernel, err := open()
		if err != nil {
			return err
		}
		defer kernel.Close()
		for frontend := range j.ours {
			if err := deleteServer(kernel, frontend); err != nil {
				return err
			}
		}
	}
	return errors.Join(new(policy).sync(nil), j.delete())
}
