package daemon

import (
	"errors"
	"fmt"
	"runtime"

	"twill/backend"
	"twill/internal/kernel"
	"twill/internal/repair"
	"twill/subnet"
)

// enableForwarding makes the node a router in each enabled family.
func enableForwarding(underlay backend.Underlay, witness repair.Witness) error {
	for family, uplink := range underlay {
		forwarding := kernel.Sysctl("net/ipv4/ip_forward")
		if family == subnet.IPv6 {
			forwarding = "net/ipv6/conf/all/forwarding"
			// A router ignores advertisements unless this is 2, and would lose its default route.
			advertisements := kernel.Sysctl("net/ipv6/conf/" + uplink.Name + "/accept_ra")
			if accepted, _ := advertisements.Get(); accepted == 1 {
				if _, err := advertisements.Set(2); err != nil {
					return err
				}
			}
		}
		changed, err := forwarding.Set(1)
		if witness.Saw(changed, repair.Sysctl, string(forwarding)); err != nil {
			return fmt.Errorf("turn on %s forwarding: %w", family, err)
		}
	}
	return nil
}

// tuneConntrack raises what is too low for a node that translates services. The limit on entries
// is the whole machine's, and perCore 0 leaves it alone.
func tuneConntrack(perCore int) error {
	least := map[kernel.Sysctl]int{
		// A segment outside the window would skip NAT, and the client would answer it with a reset.
		"tcp_be_liberal": 1,
		// An idle connection outlives TCP keep-alive, and a half-closed one a slow answer.
		"tcp_timeout_established": 86400,
		"tcp_timeout_close_wait":  3600,
	}
	if perCore > 0 {
		least["max"] = conntrackLimit(perCore, runtime.NumCPU())
		least["buckets"] = least["max"] / 4
	}
	var errs []error
	for _, name := range []kernel.Sysctl{"tcp_be_liberal", "tcp_timeout_established", "tcp_timeout_close_wait", "max", "buckets"} {
		if value, wanted := least[name]; wanted {
			_, err := ("net/netfilter/nf_conntrack_" + name).Raise(value)
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}

// conntrackLimit keeps to the bounds that kube-proxy does.
func conntrackLimit(perCore, cores int) int { return min(max(perCore*cores, 1<<17), 1<<20) }
