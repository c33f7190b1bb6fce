package daemon

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"twill/internal/linux/bridge"
	"twill/internal/reconcile/retry"
	"twill/subnet"
)

// previousLease returns what the node last held: under twill, or else under flannel.
func (d *Daemon) previousLease() subnet.Lease {
	if saved := d.state.get().Lease; len(saved.Blocks) > 0 {
		return saved
	}
	var l subnet.Lease
	for _, s := range readSubnetFile(d.config.Paths.SubnetFile) {
		l.Blocks = append(l.Blocks, subnet.Block{Subnet: s})
	}
	return l
}

// wantedLease returns what the node publishes, on the subnets that it had.
func (s *session) wantedLease(previous subnet.Lease) subnet.Lease {
	l := subnet.Lease{ID: s.state.id, Node: s.config.NodeName, Backend: s.network.Backend.Type}
	for _, r := range s.network.Ranges {
		had, _ := previous.Block(r.Family())
		l.Blocks = append(l.Blocks, subnet.Block{
			Subnet: had.Subnet, PublicIP: s.underlay[r.Family()].PublicIP, BackendData: s.transport.Data(r.Family()),
		})
	}
	return l
}

// keepLease claims the node's lease and holds it until the session ends. It offers the lease once:
// as the store grants it or, if the store is out of reach, as it was saved. life outlasts the session.
func (s *session) keepLease(ctx, life context.Context, previous subnet.Lease, offers chan<- subnet.Lease) {
	var (
		once    sync.Once
		offered subnet.Lease
		held    *holding
	)
	offer := func(l subnet.Lease) subnet.Lease {
		once.Do(func() { offered = l; offers <- l })
		return offered
	}
	want := s.wantedLease(previous)
	saved, fits := want, s.fits(s.state.get().Lease)
	canResume := func() bool { return fits && !s.state.get().Lost }
	resume := func() {
		if canResume() {
			offer(saved)
		}
	}
	silence := time.AfterFunc(storePatience, resume)
	defer silence.Stop()

	retry.Forever(ctx, func() {
		granted, err := s.claim(ctx, want)
		silence.Stop()
		switch {
		case ctx.Err() != nil:
			return
		case errors.Is(err, subnet.ErrUnreachable) && (canResume() || held != nil):
			s.health.set(partRenewal, err)
			resume()
			return
		case err != nil:
			if errors.Is(err, subnet.ErrLost) && !s.state.get().Lost {
				s.state.update(s.health, func(saved *savedState) { saved.Lost = true })
			}
			s.health.set(partLease, err)
			return
		}
		if held == nil {
			s.config.Log.Info("subnet held", "subnets", granted.lease.Subnets(), "publicIP", want.Blocks[0].PublicIP)
		}
		held, want = &granted, granted.lease
		s.leaseEnd.Store(new(time.Now().Add(s.config.LeaseTTL)))
		s.state.update(s.health, func(saved *savedState) {
			saved.setLease(want, s.underlay, s.config.Store)
			saved.Kubernetes, saved.Zone = s.config.Kubernetes.Enabled, s.zone
		})
		if !slices.Equal(offer(want).Subnets(), want.Subnets()) {
			s.end(fmt.Errorf("%w: the store gave the node other subnets", errRestart))
			return
		}
		s.health.set(partLease, nil)
		s.health.set(partRenewal, nil)
		if err := held.hold(ctx); ctx.Err() == nil {
			s.health.set(partRenewal, err)
		}
	})
	if held != nil && held.leave != nil && life.Err() != nil {
		leaving, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second/2)
		defer cancel()
		held.leave(leaving)
	}
}

func (s *session) claim(ctx context.Context, want subnet.Lease) (holding, error) {
	ports, err := bridge.Ports()
	if err != nil {
		return holding{}, err
	}
	return s.source.claim(ctx, s.network, subnet.Claim{Lease: want, InUse: len(ports) > 0})
}

// fits reports whether a lease has a good subnet in each of the network's families.
func (s *session) fits(l subnet.Lease) bool {
	return !slices.ContainsFunc(s.network.Ranges, func(r subnet.Range) bool {
		b, _ := l.Block(r.Family())
		return !s.source.fits(r, b.Subnet)
	})
}
