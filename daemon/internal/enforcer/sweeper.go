package enforcer

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"

	"twill/internal/ipmath"
	"twill/internal/node/pods"
	"twill/internal/reconcile/loop"
	"twill/internal/reconcile/publish"
	"twill/subnet"
)

// A sweeper removes the tracked connections of the addresses that pods have left. The next pod to have one would
// otherwise take the former's peers for servers that answer it.
type sweeper struct {
	kernel Kernel
	loop   *loop.Loop

	// mu guards what the next sweep looks at, and what the present one does.
	mu            sync.Mutex
	next, present sweep
}

// A sweep is some addresses, and those of some subnets that no pod has.
type sweep struct {
	addrs   map[netip.Addr]bool
	subnets []netip.Prefix
	pods    *publish.Map[string, pods.Record]
}

func newSweeper(env *loop.Env, kernel Kernel) *sweeper {
	s := &sweeper{kernel: kernel, next: sweep{addrs: map[netip.Addr]bool{}}}
	// Each sweep reads the kernel's whole table, so a stream of ending pods must not keep one running.
	s.loop = env.New(loop.Options{Name: "policy-flows", Part: env.Health.Warning("policy"), Sync: s.sync, Throttle: 3})
	return s
}

// restart sweeps up after the pods that have ended unseen.
func (s *sweeper) restart(subnets []netip.Prefix, running *publish.Map[string, pods.Record]) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.next.subnets, s.next.pods = subnets, running
	s.loop.Wake()
}

func (s *sweeper) release(addrs []netip.Addr) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, addr := range addrs {
		s.next.addrs[addr] = true
		s.loop.Wake()
	}
}

// await returns once a new pod's addresses have no entries, which as a rule is at once.
func (s *sweeper) await(ctx context.Context, addrs []netip.Addr) error {
	s.mu.Lock()
	used := slices.ContainsFunc(addrs, func(addr netip.Addr) bool { return s.next.mayHave(addr) || s.present.mayHave(addr) })
	s.mu.Unlock()
	if !used {
		return nil
	}
	s.release(addrs)
	return s.loop.Flush(ctx)
}

func (w sweep) mayHave(addr netip.Addr) bool { return w.addrs[addr] || w.subnets != nil }

func (s *sweeper) sync(context.Context) error {
	s.mu.Lock()
	w := s.next
	s.present, s.next = w, sweep{addrs: map[netip.Addr]bool{}}
	s.mu.Unlock()
	var err error
	if len(w.addrs) > 0 || w.subnets != nil {
		err = s.kernel.Forget(w.gone())
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.present = sweep{}
	if err == nil {
		return nil
	}
	maps.Copy(s.next.addrs, w.addrs)
	if s.next.subnets == nil {
		s.next.subnets, s.next.pods = w.subnets, w.pods
	}
	return fmt.Errorf("the connections of pods that have ended cannot be removed: %w", err)
}

func (w sweep) gone() func(netip.Addr) bool {
	inUse := map[netip.Addr]bool{}
	for _, s := range w.subnets {
		inUse[s.Addr()], inUse[subnet.Gateway(s)] = true, true
	}
	if w.pods != nil {
		for _, record := range w.pods.All() {
			for _, addr := range record.Addrs {
				inUse[addr] = true
			}
		}
	}
	return func(addr netip.Addr) bool { return w.addrs[addr] || !inUse[addr] && ipmath.Within(w.subnets, addr) }
}
