package probe

import (
	"context"
	"maps"
	"net/netip"
	"sync"
	"time"

	"twill/internal/node/localapi"
	"twill/internal/reconcile/unwind"
	"twill/subnet"
)

const (
	// pace is the time between two probes after a round's first few, so that a large cluster makes a round
	// longer and no dearer.
	pace = time.Second
	few  = 10
	// rest is the pause between rounds.
	rest = 3 * time.Second
	// patience is far above any round trip between the nodes of one cluster.
	patience = 2 * time.Second
)

// A Monitor keeps asking whether the peers can be reached over the overlay. The zero value is ready.
type Monitor struct {
	mu   sync.Mutex
	last map[netip.Prefix]Result
}

// Run probes until the context ends. It calls peers once for each round of them all, and not for each probe.
func (m *Monitor) Run(ctx context.Context, peers func() []subnet.Lease) {
	var flying sync.WaitGroup
	defer unwind.Wait(&flying)
	pause := func(d time.Duration) bool {
		select {
		case <-ctx.Done():
		case <-time.After(d):
		}
		return ctx.Err() == nil
	}
	for wait := pace / few; pause(wait); wait = rest {
		present := map[netip.Prefix]bool{}
		for _, l := range peers() {
			for _, b := range l.Blocks {
				present[b.Subnet] = true
				if len(present) > few && !pause(pace) {
					return
				}
				flying.Go(func() { m.note(b.Subnet, Reach(ctx, Address(l.Backend, b.Subnet), patience)) })
			}
		}
		m.mu.Lock()
		maps.DeleteFunc(m.last, func(p netip.Prefix, _ Result) bool { return !present[p] })
		m.mu.Unlock()
	}
}

// Reach tries UDP, and then ICMP, which most host firewalls let in.
func Reach(ctx context.Context, to netip.Addr, patience time.Duration) Result {
	if r := Send(ctx, UDP, to, Small, patience/2); r.Alive() {
		return r
	}
	return Send(ctx, ICMP, to, Small, patience/2)
}

func (m *Monitor) note(p netip.Prefix, r Result) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.last == nil {
		m.last = map[netip.Prefix]Result{}
	}
	m.last[p] = r
}

// Report returns what was last found of each of the peers' subnets.
func (m *Monitor) Report(peers []subnet.Lease) []localapi.Peer {
	m.mu.Lock()
	defer m.mu.Unlock()
	all := []localapi.Peer{}
	for _, l := range peers {
		for _, b := range l.Blocks {
			p := localapi.Peer{Node: l.Node, Subnet: b.Subnet, PublicIP: b.PublicIP, State: localapi.Unprobed}
			if r, probed := m.last[b.Subnet]; r.Alive() {
				p.State, p.RTTSeconds = localapi.Reachable, r.RTT.Seconds()
			} else if probed {
				p.State = localapi.Unreachable
			}
			all = append(all, p)
		}
	}
	return all
}
