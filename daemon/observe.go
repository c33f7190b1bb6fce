package daemon

import (
	"context"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"twill/backend"
	"twill/daemon/internal/metrics"
	"twill/internal/control/pki"
	"twill/internal/diagnose/probe"
	"twill/internal/linux/kernel"
	"twill/internal/netfilter/firewall"
	"twill/internal/node/layout"
	"twill/internal/node/pods"
	"twill/internal/reconcile/retry"
	"twill/internal/reconcile/unwind"
	"twill/subnet"
)

// scrapePatience is how long a scrape waits for a loop that is busy.
const scrapePatience = 5 * time.Second

// snapshot leaves out what cannot be read, since a scrape has no other way to fail in part.
func (d *Daemon) snapshot() metrics.Snapshot {
	ctx, cancel := context.WithTimeout(context.Background(), scrapePatience)
	defer cancel()
	m := metrics.Snapshot{Status: d.status(ctx), CountsBytes: d.config.CountBytes, Paused: d.repairs.PausedFor() > 0, Addresses: map[string]metrics.Addresses{}}
	m.StoreUp = d.storeUp.Load()
	if cert, err := pki.LoadCert(d.config.Store.CertFile); err == nil {
		m.Certificate = cert.NotAfter
	}
	s := d.session.Load()
	if s == nil {
		return m
	}
	if end := s.leaseEnd.Load(); end != nil && !d.config.Kubernetes.Enabled {
		m.LeaseEnd = *end
	}
	for _, own := range s.lease.Subnets() {
		used, size := pods.Usage(d.config.Paths, own)
		m.Addresses[subnet.FamilyOf(own.Addr()).String()] = metrics.Addresses{Used: float64(used), Size: size}
	}
	m.Peers, m.Drops = s.monitor.Report(s.peers.sorted()), s.drops()
	if traffic, err := firewall.ReadTraffic(); err == nil {
		if m.Owners, err = s.router.Owners(ctx, slices.Collect(maps.Keys(traffic))); err == nil {
			m.Traffic = traffic
		}
	}
	return m
}

// drops joins the backend's own counts with those that the kernel keeps for its devices.
func (s *session) drops() map[string]uint64 {
	drops := map[string]uint64{"device-receive": 0, "device-send": 0}
	if counting, ok := s.transport.(backend.DropCounter); ok {
		maps.Copy(drops, counting.Drops())
	}
	for _, name := range layout.Tunnels(s.network) {
		if link, _ := kernel.FindLink(name); link != nil && link.Attrs().Statistics != nil {
			stats := link.Attrs().Statistics
			drops["device-receive"] += stats.RxDropped + stats.RxErrors
			drops["device-send"] += stats.TxDropped + stats.TxErrors
		}
	}
	return drops
}

// keepProbing asks the peers whether they can be reached, and answers when they ask.
func (s *session) keepProbing(ctx context.Context) {
	var wg sync.WaitGroup
	defer unwind.Wait(&wg)
	publicIP := func(addr netip.Addr) netip.Addr {
		for _, b := range s.peers.blocks() {
			if b.Subnet.Contains(addr) {
				return b.PublicIP
			}
		}
		return netip.Addr{}
	}
	for _, own := range s.lease.Subnets() {
		p := partProbes + part(subnet.FamilyOf(own.Addr()).String())
		wg.Go(func() {
			retry.Forever(ctx, func() {
				listening := time.AfterFunc(settleTime, func() { s.health.set(p, nil) })
				err := probe.Respond(ctx, probe.Address(s.lease.Backend, own), publicIP)
				listening.Stop()
				s.health.set(p, err)
			})
		})
	}
	s.monitor.Run(ctx, s.peers.sorted)
}
