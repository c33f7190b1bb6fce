// Package routing is a node's loop for services, host ports and the firewall.
package routing

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"twill/daemon/internal/metrics"
	"twill/internal/netfilter/firewall"
	"twill/internal/netfilter/foreign"
	"twill/internal/node/layout"
	"twill/internal/reconcile/repair"
	"twill/internal/reconcile/unwind"
	"twill/internal/reconcile/wake"
	"twill/svc"
)

const (
	// tick paces the engine's own work, and the end of a wait.
	tick = 250 * time.Millisecond
	// slowTick paces what no event announces, and may need a program to find out.
	slowTick = 2 * time.Second
)

// Config is what a router is made from.
type Config struct {
	Settings
	Paths    layout.Paths
	NodeName string
	Firewall firewall.Config
	Log      *slog.Logger
	// Found is whose rules the node had when the router was made.
	Found         foreign.Findings
	KubeProxyRuns bool
	// Inherited, if set, is the engine that took kube-proxy's place on this node.
	Inherited EngineName
	// Warn hears once of each way in which a service is not fully served.
	Warn func(svc.ID, string)
	// Announce hears each service's cluster IPs, and none once it has gone.
	Announce func(svc.ID, []netip.Addr)
	// Report hears why the kernel does not hold the routes, and nil once it does.
	Report  func(error)
	Metrics metrics.Loop
	Repairs *repair.Keeper
}

// Settings is the part of a Config that the operator chooses.
type Settings struct {
	Engine EngineName
	// Why, if set, is the reason for an engine that was not the operator's choice.
	Why  string
	Zone string
	// NodePortRanges, if set, holds the only addresses of the node that serve node ports.
	NodePortRanges []netip.Prefix
	// NodePortLoopback serves them on 127.0.0.1 too.
	NodePortLoopback bool
	DrainTimeout     time.Duration
	// ForwardRules lets pod and service traffic through foreign chains that drop by default.
	ForwardRules bool
}

// A Router keeps the kernel following the services and the pods' host ports.
type Router struct {
	config       Config
	firewall     *firewall.Firewall
	watch        *firewall.Watch
	engine       svc.Engine
	engineName   EngineName
	engineReason string
	endings      *endings
	checks       *healthChecks

	// mu guards the news that waits for the loop.
	mu      sync.Mutex
	updates []svc.Update
	// heard is when the first of those came.
	heard   time.Time
	offline bool
	moved   bool
	wake    wake.Signal
	calls   chan func()
	stopped chan struct{}
	// updated is when the loop last found the kernel current.
	updated atomic.Pointer[time.Time]
	// node is written by the loop alone.
	node atomic.Pointer[svc.Node]

	// All below belongs to the loop.
	table    *svc.Table
	services map[svc.ID]*svc.Service
	pods     map[svc.ID]*hostPortPod
	// loaded says that services is whole, so that what it lacks may be pruned.
	loaded bool
	// recalled says that services has been filled from the disk.
	recalled bool
	// synced is when the kernel was last compared with the table, or zero if it must be.
	synced   time.Time
	syncTook time.Duration
	// settled says that what other engines left has been removed.
	settled bool
	// evicted says that what flannel and kube-proxy left has been.
	evicted     bool
	bridgeIndex int
	// owed is when the oldest update that the kernel lacks came.
	owed    time.Time
	failure error
	retryAt time.Time
	notices notices
	saver   saver
}

// New chooses the engine and changes nothing. The caller must call Run.
func New(c Config) (*Router, error) {
	c.Firewall.LoopbackAnywhere = c.NodePortLoopback
	if c.Engine == Off {
		c.Firewall.ServiceNetworks = nil // They are another program's to serve.
	}
	f, err := firewall.New(c.Firewall)
	if err != nil {
		return nil, err
	}
	r := &Router{
		config: c, firewall: f, wake: wake.New(), calls: make(chan func()), stopped: make(chan struct{}), moved: true,
		table: svc.NewTable(), services: map[svc.ID]*svc.Service{}, notices: newNotices(), saver: newSaver(c.Paths),
		endings: newEndings(c.Firewall.Networks, c.DrainTimeout, c.Log),
	}
	r.node.Store(new(svc.Node))
	r.updated.Store(new(time.Time))
	r.checks = newHealthChecks(&r.node)
	if err = r.startEngine(); err == nil {
		if r.watch, err = f.Watch(); err != nil {
			r.engine.Close()
		}
	}
	if err != nil {
		f.Close()
		return nil, err
	}
	return r, nil
}

// Engine returns the engine in use.
func (r *Router) Engine() EngineName { return r.engineName }

// EngineReason says why it is that one.
func (r *Router) EngineReason() string { return r.engineReason }

// Rules returns what the node's rules depend on.
func (r *Router) Rules() firewall.Config { return r.config.Firewall }

// LastUpdated returns when the kernel was last known to be current, or the zero Time.
func (r *Router) LastUpdated() time.Time { return *r.updated.Load() }

// IsLocal reports whether an address is the node's or one of its pods'.
func (r *Router) IsLocal(addr netip.Addr) bool { return addr.IsLoopback() || r.node.Load().Has(addr) }

// Saved returns the services as they were last saved.
func (r *Router) Saved() []svc.Service { return r.saver.load(r.config.Log) }

// Push hands the router news of the services.
func (r *Router) Push(u svc.Update) {
	r.tell(func() { r.updates, r.heard = append(r.updates, u), cmp.Or(r.heard, time.Now()) })
}

// Offline says that no services will come for now.
func (r *Router) Offline() { r.tell(func() { r.offline = true }) }

// Moved says that the node's links, addresses or routes may have changed.
func (r *Router) Moved() { r.tell(func() { r.moved = true }) }

func (r *Router) tell(note func()) {
	r.mu.Lock()
	note()
	r.mu.Unlock()
	r.wake.Raise()
}

// call runs a function in the loop.
func (r *Router) call(ctx context.Context, f func()) error {
	done := make(chan struct{})
	select {
	case r.calls <- func() { f(); close(done) }:
		<-done
		return nil
	case <-r.stopped:
		return errors.New("the daemon is starting afresh; try again")
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Run works until the context ends, and leaves the kernel as it is.
func (r *Router) Run(ctx context.Context) {
	var background sync.WaitGroup
	defer unwind.Wait(&background)
	defer r.close()
	background.Go(func() { r.endings.run(ctx) })
	background.Go(func() { r.watch.Run(ctx, r.wake.Raise) })
	fast, slow := time.NewTicker(tick), time.NewTicker(slowTick)
	defer fast.Stop()
	defer slow.Stop()
	for {
		r.pass()
		select {
		case <-ctx.Done():
			return
		case <-r.wake:
		case call := <-r.calls:
			call()
		case now := <-fast.C:
			r.tend(now)
		case <-slow.C:
			r.doChores()
		}
	}
}

func (r *Router) close() {
	close(r.stopped)
	r.saver.flush(r.services, r.config.Log)
	r.checks.close()
	r.engine.Close()
	r.firewall.Close()
}

// pass takes in the news and applies the difference that it makes.
func (r *Router) pass() {
	r.mu.Lock()
	updates, offline, moved := r.updates, r.offline, r.moved
	r.owed = cmp.Or(r.owed, r.heard)
	r.updates, r.heard, r.moved = nil, time.Time{}, false
	r.mu.Unlock()
	if moved {
		r.readNode()
	}
	r.followFirewall()
	for _, u := range updates {
		r.absorb(u)
	}
	if !r.loaded && offline {
		r.recallSaved()
		// What is in the kernel is at least as new as what was saved, but a proxy has nothing there.
		if r.loaded = !r.replacesKubeProxy() && (r.engineName == Userspace || r.config.Found.Engine != string(r.engineName)); !r.loaded {
			r.report(nil)
		}
	}
	if !r.loaded || time.Now().Before(r.retryAt) || r.waits() {
		return
	}
	if r.failure = r.program(); r.failure != nil {
		if !r.synced.IsZero() {
			// Someone may have changed the kernel under us. Comparing afresh puts that right.
			r.config.Log.Info("reading the kernel again", "cause", r.failure)
			r.synced = time.Time{}
			r.pass()
			return
		}
		r.retryAt = time.Now().Add(2 * tick)
	} else {
		r.config.Metrics.Programmed(r.owed)
		r.owed = time.Time{}
	}
	r.report(r.failure)
}

// waits reports that changes cannot be followed without a repair, and that an operator holds those.
func (r *Router) waits() bool {
	return r.settled && r.synced.IsZero() && r.config.Repairs.PausedFor() > 0
}

func (r *Router) report(failure error) {
	if failure == nil {
		r.updated.Store(new(time.Now()))
	}
	r.checks.setHealthy(failure == nil)
	r.config.Report(failure)
}

// program makes the kernel follow the table.
func (r *Router) program() error {
	if r.synced.IsZero() {
		return r.config.Metrics.Time(true, r.sync)
	}
	gone, come := r.table.Changes()
	if len(gone)+len(come) == 0 {
		return nil
	}
	update := func() error { return r.config.Metrics.Time(false, func() error { return r.engine.Update(gone, come) }) }
	if err := r.endings.follow(gone, come, r.engine, update); err != nil {
		return err
	}
	r.notices.routesChanged(gone, come, r.engine)
	return nil
}

func (r *Router) sync() error {
	start := time.Now()
	r.readPods()
	r.table.Changes()
	routes := r.table.Routes()
	if err := errors.Join(r.prepareNode(nil), r.bridgeNetfilter(), r.adoptVirtualServers()); err != nil {
		return err
	}
	if err := r.endings.replace(routes, r.engine, func() ([]svc.Frontend, error) {
		err := r.engine.Sync(routes)
		return r.firewall.Retired(), err
	}); err != nil {
		return err
	}
	if err := errors.Join(r.openLoopback(), r.removeOtherEngines()); err != nil {
		return err
	}
	r.notices.routesReplaced(routes, r.engine)
	r.openForwarding()
	r.openLegacyForwarding()
	r.evict()
	if !r.settled {
		r.config.Log.Info("services programmed", "services", len(r.services), "frontends", len(routes), "took", time.Since(start).Round(time.Millisecond))
	}
	r.synced, r.syncTook, r.settled = time.Now(), time.Since(start), true
	return nil
}

func (r *Router) doChores() {
	if r.synced.IsZero() {
		return
	}
	if len(r.pods) > 0 {
		r.readPods()
	}
	if r.config.Repairs.PausedFor() == 0 {
		r.openLegacyForwarding()
		r.evict()
	}
	r.checks.retry()
	r.logNotices()
	r.saver.saveSoon(r.services, r.config.Log)
}

func (r *Router) openForwarding() {
	r.notices.setNode("forward", foreign.OpenForwarding(r.config.Firewall.Networks, r.config.Firewall.Marks.Admit, r.config.ForwardRules))
}

func (r *Router) openLegacyForwarding() {
	if r.config.ForwardRules || !r.settled {
		r.notices.setNode("legacy", foreign.OpenLegacyForwarding(r.config.Firewall.Networks, r.config.Firewall.Marks.Admit, r.config.ForwardRules))
	}
}
