// Package probes asks the peers whether they can be reached over the overlay, and answers when they ask.
package probes

import (
	"context"
	"net/netip"

	"twill/daemon/internal/lease"
	"twill/daemon/internal/peers"
	"twill/internal/diagnose/probe"
	"twill/internal/node/localapi"
	"twill/internal/reconcile/loop"
	"twill/internal/reconcile/publish"
	"twill/subnet"
)

// A Prober probes and responds.
type Prober struct {
	peers   *peers.Directory
	monitor probe.Monitor
	tasks   []func(context.Context) error
}

// New returns one that opens no socket until it is run.
func New(env *loop.Env, node *publish.Value[lease.Node], directory *peers.Directory) *Prober {
	p := &Prober{peers: directory}
	for _, family := range []subnet.Family{subnet.IPv4, subnet.IPv6} {
		part := env.Health.Warning("probes-" + family.String())
		own := publish.Select(node, func(n lease.Node) (addr netip.Addr) {
			if b, enabled := n.Lease.Block(family); enabled {
				addr = probe.Address(n.Lease.Backend, b.Subnet)
			}
			return addr
		})
		p.tasks = append(p.tasks, loop.NewTask(part, func(ctx context.Context) error {
			addr := own.Last()
			if !addr.IsValid() {
				return loop.ErrWaiting
			}
			return loop.Steady(part, func() error { return probe.Respond(ctx, addr, directory.PublicIP) })
		}, own).Run)
	}
	serving := publish.Select(node, func(lease.Node) bool { return true })
	p.tasks = append(p.tasks, loop.NewTask(nil, func(ctx context.Context) error {
		if serving.Last() {
			p.monitor.Run(ctx, directory.Sorted)
		}
		return loop.ErrWaiting
	}, serving).Run)
	return p
}

// Report returns what was last found of each of the peers' subnets.
func (p *Prober) Report() []localapi.Peer { return p.monitor.Report(p.peers.Sorted()) }

// Run works until the context ends.
func (p *Prober) Run(ctx context.Context) error { return loop.RunAll(ctx, p.tasks...) }
