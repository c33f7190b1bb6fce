package e2e

import (
	"fmt"
	"strings"
	"testing"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
)

func TestConntrackTimeoutsAreSetAsGiven(t *testing.T) {
	labtest.NeedEngine(t, "nftables")
	t.Parallel()
	b := labtest.New(t, 1, labtest.On("nftables", lab.IPv4,
		"--conntrack-tcp-timeout-established=2h", "--conntrack-tcp-timeout-close-wait=0",
		"--conntrack-udp-timeout=2m", "--conntrack-udp-timeout-stream=45s"))
	// The first and the last are below the kernel's defaults, and the second is its default.
	for name, want := range map[string]string{
		"tcp_timeout_established": "7200",
		"tcp_timeout_close_wait":  "60",
		"udp_timeout":             "120",
		"udp_timeout_stream":      "45",
	} {
		labtest.Eventually(t, func() error {
			got := labtest.Sh(t, b.Nodes[0].Host, "cat /proc/sys/net/netfilter/nf_conntrack_"+name)
			if strings.TrimSpace(got) != want {
				return fmt.Errorf("%s is %s, want %s", name, got, want)
			}
			return nil
		})
	}
}
