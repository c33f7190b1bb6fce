package daemon

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"runtime"
	"time"

	"twill/backend"
	"twill/internal/linux/kernel"
	"twill/internal/node/layout"
	"twill/internal/reconcile/repair"
	"twill/subnet"
)

// pollInterval paces the look at what the kernel announces no change to.
const pollInterval = 500 * time.Millisecond

// A setting is a sysctl that the node needs.
type setting struct {
	name  kernel.Sysctl
	value int
	// orMore says that a higher value will do.
	orMore bool
}

func (s setting) apply() (changed bool, err error) {
	if s.orMore {
		return s.name.Raise(s.value)
	}
	return s.name.Set(s.value)
}

func forwardingOf(family subnet.Family) setting {
	return setting{name: kernel.Forwarding(family == subnet.IPv4), value: 1}
}

// enableForwarding makes the node a router in each enabled family.
func enableForwarding(underlay backend.Underlay) error {
	for family, uplink := range underlay {
		if family == subnet.IPv6 {
			// A router ignores advertisements unless this is 2, and would lose its default route.
			advertisements := kernel.Sysctl("net/ipv6/conf/" + uplink.Name + "/accept_ra")
			if accepted, _ := advertisements.Get(); accepted == 1 {
				if _, err := advertisements.Set(2); err != nil {
					return err
				}
			}
		}
		if _, err := forwardingOf(family).apply(); err != nil {
			return fmt.Errorf("turn on %s forwarding: %w", family, err)
		}
	}
	return nil
}

// conntrackSettings raises what is too low for a node that translates services. The limit on entries
// is the whole machine's, and perCore 0 leaves it alone.
func conntrackSettings(perCore int) []setting {
	const prefix = "net/netfilter/nf_conntrack_"
	settings := []setting{
		// A segment outside the window would skip NAT, and the client would answer it with a reset.
		{prefix + "tcp_be_liberal", 1, true},
		// An idle connection outlives TCP keep-alive, and a half-closed one a slow answer.
		{prefix + "tcp_timeout_established", 86400, true},
		{prefix + "tcp_timeout_close_wait", 3600, true},
	}
	if perCore > 0 {
		limit := conntrackLimit(perCore, runtime.NumCPU())
		settings = append(settings, setting{prefix + "max", limit, true}, setting{prefix + "buckets", limit / 4, true})
	}
	return settings
}

// conntrackLimit keeps to the bounds that kube-proxy does.
func conntrackLimit(perCore, cores int) int { return min(max(perCore*cores, 1<<17), 1<<20) }

func (s *session) settings() []setting {
	var all []setting
	for family, uplink := range s.underlay {
		if all = append(all, forwardingOf(family)); family == subnet.IPv4 {
			for _, link := range append(layout.Tunnels(s.network), layout.Bridge, uplink.Name) {
				all = append(all, setting{name: kernel.LinkForwarding(link), value: 1})
			}
		}
	}
	for name, value := range s.router.Sysctls() {
		all = append(all, setting{name: name, value: value})
	}
	return append(all, conntrackSettings(s.config.ConntrackPerCore)...)
}

// applySettings passes over those of a device that is missing, which come back with it.
func (s *session) applySettings(settings []setting, witness repair.Witness) {
	var errs []error
	for _, one := range settings {
		if witness != nil && s.repairs.HoldsOne(repair.Sysctl, string(one.name)) {
			continue
		}
		changed, err := one.apply()
		if witness.Saw(changed, repair.Sysctl, string(one.name)); !errors.Is(err, fs.ErrNotExist) {
			errs = append(errs, err)
		}
	}
	s.health.set(partSysctls, errors.Join(errs...))
}

// keepSettings starts once the node is ready: some settings are safe only behind the firewall's rules, and
// others exist only once those have had the kernel load conntrack.
func (s *session) keepSettings(ctx context.Context) {
	settings, ticker := s.settings(), time.NewTicker(pollInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
			s.applySettings(settings, s.repairs.Repaired)
		}
	}
}
