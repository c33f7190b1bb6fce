package daemon

import (
	"cmp"
	"context"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"twill/backend"
	"twill/daemon/internal/names"
	"twill/daemon/internal/routing"
	"twill/internal/diagnose"
	"twill/internal/diagnose/probe"
	"twill/internal/linux/bridge"
	"twill/internal/netfilter/firewall"
	"twill/internal/node/backends"
	"twill/internal/node/localapi"
	"twill/internal/reconcile/retry"
	"twill/internal/reconcile/unwind"
	"twill/internal/reconcile/wake"
	"twill/subnet"
)

// A session is the node at work under one network config, underlay and subnet. When one of those
// changes, the session ends and another starts, by the same path as after a restart.
type session struct {
	*Daemon
	network   subnet.Config
	underlay  backend.Underlay
	transport backend.Backend
	lease     subnet.Lease
	router    *routing.Router
	feed      feed
	rivals    rivals
	zone      string
	directory *names.Directory
	// dns is nil while the node serves no names.
	dns atomic.Pointer[localapi.DNS]
	// fastPath says how that stands, if the network asks for it.
	fastPath atomic.Pointer[string]
	// end stops the session for a reason.
	end context.CancelCauseFunc

	// drifted tells the peer loop to compare the kernel afresh, and portsChanged the loop of the bridge's ports.
	drifted, portsChanged wake.Signal
	// peers is set before the loops start. peersKnown is the same, for the watch that starts before them.
	peers      *peerSet
	peersKnown atomic.Pointer[peerSet]
	peerCount  atomic.Int64
	monitor    probe.Monitor
	// leaseEnd is when the lease key ends, unless it is renewed.
	leaseEnd atomic.Pointer[time.Time]
	setup    diagnose.Setup

	// These belong to the peer loop. repairing says that what it now writes, it has written before.
	repairing     bool
	bridgeMAC     net.HardwareAddr
	tunnelIndexes map[string]int
}

// serve runs one session and returns why it ended. It changes nothing on the node before the
// underlay is known to be sound and the subnet to be ours.
func (d *Daemon) serve(ctx context.Context, network subnet.Config) (err error) {
	s := &session{Daemon: d, network: network, drifted: wake.New(), portsChanged: wake.New(), tunnelIndexes: map[string]int{}, directory: names.NewDirectory(network.Domain)}
	s.zone = d.findZone()
	s.feed = d.source.feed(s)
	if err := s.checkPredecessors(); err != nil {
		return err
	}
	previous := d.previousLease()
	if s.underlay, err = d.findUnderlay(ctx, network); err != nil {
		return err
	}
	if err := checkCollisions(network, d.config.Kubernetes.Enabled); err != nil {
		return err
	}
	if s.transport, err = backends.New(backend.Options{
		Network: network, Underlay: s.underlay, Previous: previous, Log: d.config.Log, Witness: s.witness, Drifted: s.drifted.Raise, Paths: d.config.Paths,
	}); err != nil {
		return err
	}

	var wg sync.WaitGroup
	defer d.health.endSession()
	defer unwind.Wait(&wg)
	life := ctx
	ctx, s.end = context.WithCancelCause(ctx)
	defer s.end(nil)
	wg.Go(func() { s.watchPremises(ctx) })
	offers := make(chan subnet.Lease, 1)
	wg.Go(func() { s.keepLease(ctx, life, previous, offers) })
	select {
	case s.lease = <-offers:
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	if err := s.setUp(); err != nil {
		return err
	}
	d.session.Store(s)
	defer d.session.Store(nil)
	d.health.set(partNode, nil)

	wg.Go(func() { s.router.Run(ctx) })
	wg.Go(func() { s.forward(ctx) })
	wg.Go(func() { s.keepPeers(ctx) })
	wg.Go(func() { s.keepPorts(ctx) })
	wg.Go(func() { s.keepProbing(ctx) })
	wg.Go(func() { s.followServices(ctx) })
	opened := make(chan struct{})
	wg.Go(func() { s.keepNames(ctx, sync.OnceFunc(func() { close(opened) })) })
	<-opened
	wg.Go(func() { s.keepFiles(ctx) })
	<-ctx.Done()
	return context.Cause(ctx)
}

// setUp does what must be in place before the loops start.
func (s *session) setUp() (err error) {
	c := s.config
	marks, _ := firewall.MarksIn(c.MarkMask) // New has checked it.
	if _, err := bridge.Ensure(s.lease.Subnets(), s.transport.MTU(), nil); err != nil {
		return err
	}
	if err := removeTunnels(s.state.get().Tunnels, s.network); err != nil {
		return err
	}
	s.state.update(s.health, func(saved *savedState) { saved.setTunnels(s.network) })
	settings, found, err := s.inherit()
	if err != nil {
		return err
	}
	s.router, err = routing.New(routing.Config{
		Found: found, KubeProxyRuns: s.rivals.kubeProxy, Inherited: s.state.get().Inherited.Engine, Warn: s.feed.warn,
		Settings: settings, Paths: c.Paths, NodeName: c.NodeName, Log: c.Log, Announce: s.directory.Set,
		Firewall: firewall.Config{
			Networks: s.network.Networks(), Subnets: s.lease.Subnets(), ServiceNetworks: s.network.ServiceNetworks(),
			MTU: s.transport.MTU(), Marks: marks, Masquerade: c.Masquerade, MasqueradeExcept: c.MasqueradeExcept, FullyRandom: c.FullyRandom,
			CountBytes: c.CountBytes,
		},
		Report: func(err error) { s.health.set(partServices, err) }, Metrics: s.metrics.Services, Repairs: s.repairs,
	})
	if err != nil {
		return err
	}
	s.peers, s.setup = newPeerSet(s.network, s.lease), s.describeSetup(s.router.Rules(), settings)
	s.peersKnown.Store(s.peers)
	if err := setupFormat.Save(setupPath(c.Paths), s.setup); err != nil {
		c.Log.Warn("trace and doctor will need the daemon", "error", err)
	}
	return nil
}

// findZone returns the zone that the flags give, or else the cluster.
func (d *Daemon) findZone() string {
	if place := d.source.place(); place.Known || !d.config.Kubernetes.Enabled {
		return cmp.Or(d.config.Routing.Zone, place.Zone)
	}
	return cmp.Or(d.config.Routing.Zone, d.state.get().Zone)
}

// forward runs the part of the backend that the kernel does not.
func (s *session) forward(ctx context.Context) {
	retry.Forever(ctx, func() {
		// A backend that gets as far as forwarding is past its earlier failure.
		recovered := time.AfterFunc(100*time.Millisecond, func() { s.health.set(partForwarder, nil) })
		s.drifted.Raise()
		err := s.transport.Run(ctx)
		recovered.Stop()
		s.health.set(partForwarder, err)
	})
}
