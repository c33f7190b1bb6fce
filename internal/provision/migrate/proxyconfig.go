package migrate

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"sigs.k8s.io/yaml"

	"twill/internal/netfilter/foreign"
	"twill/svc"
)

// proxyConfig is the part of a KubeProxyConfiguration that changes what happens to packets.
type proxyConfig struct {
	Kind                                   string
	Mode                                   foreign.ProxyMode
	HealthzBindAddress, MetricsBindAddress string
	NodePortAddresses                      []string
	Conntrack                              struct{ MaxPerCore *int }
	IPTables, NFTables                     struct {
		MasqueradeAll      bool
		LocalhostNodePorts *bool
	}
	IPVS struct{ Scheduler string }
}

// ReadProxyConfig turns kube-proxy's config into settings.
func (r *Report) ReadProxyConfig(text []byte) error {
	var c proxyConfig
	if err := yaml.Unmarshal(text, &c); err != nil {
		return fmt.Errorf("kube-proxy's config: %w", err)
	}
	c.Mode = cmp.Or(c.Mode, foreign.ProxyIPTables)
	if c.Kind != "KubeProxyConfiguration" || !slices.Contains([]foreign.ProxyMode{foreign.ProxyIPTables, foreign.ProxyNFTables, foreign.ProxyIPVS}, c.Mode) {
		return errors.New("kube-proxy's config is not a KubeProxyConfiguration for the iptables, nftables or ipvs mode")
	}
	r.noteMode(c.Mode)
	r.Settings["services"] = "nftables"
	if c.Mode == foreign.ProxyIPVS {
		r.Settings["services"] = "ipvs"
		var scheduler svc.Scheduler
		if err := scheduler.UnmarshalText([]byte(cmp.Or(c.IPVS.Scheduler, "rr"))); err != nil {
			add(&r.Warnings, "kube-proxy's scheduler is not kept: %v.", err)
		} else {
			r.Settings["default-scheduler"] = scheduler.String()
		}
	}
	r.readNodePorts(c)
	if n := c.Conntrack.MaxPerCore; n != nil {
		r.Settings["conntrack-max-per-core"] = strconv.Itoa(*n)
	}
	for flag, given := range map[string]struct {
		text string
		port uint16
	}{"healthz-bind-address": {c.HealthzBindAddress, 10256}, "metrics-bind-address": {c.MetricsBindAddress, 10249}} {
		if at, err := netip.ParseAddrPort(given.text); err == nil {
			r.Settings[flag] = at.String()
		} else if addr, err := netip.ParseAddr(given.text); err == nil {
			r.Settings[flag] = netip.AddrPortFrom(addr, given.port).String()
		}
	}
	if c.IPTables.MasqueradeAll || c.NFTables.MasqueradeAll {
		add(&r.Warnings, "masqueradeAll has no equal: endpoints will see the addresses of their client pods.")
	}
	return nil
}

func (r *Report) readNodePorts(c proxyConfig) {
	var ranges []string
	loopback := len(c.NodePortAddresses) == 0
	for _, text := range c.NodePortAddresses {
		if p, err := netip.ParsePrefix(text); err == nil {
			ranges, loopback = append(ranges, p.String()), loopback || p.Contains(netip.AddrFrom4([4]byte{127, 0, 0, 1}))
		}
	}
	if len(ranges) > 0 {
		r.Settings["nodeport-addresses"] = strings.Join(ranges, ",")
	} else if c.Mode == foreign.ProxyNFTables || len(c.NodePortAddresses) > 0 {
		add(&r.Warnings, "kube-proxy serves node ports on each Node's primary address, and twill on all of its addresses. To limit that, set nodeport-addresses to the nodes' range.")
	}
	if on := c.IPTables.LocalhostNodePorts; c.Mode == foreign.ProxyIPTables && loopback && (on == nil || *on) {
		r.Settings["nodeport-loopback"] = "true"
	}
}
