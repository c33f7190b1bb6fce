package migrate

import (
	"bufio"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	utilyaml "k8s.io/apimachinery/pkg/util/yaml"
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
	Conntrack                              conntrackConfig
	DetectLocalMode                        string
	IPTables, NFTables                     struct {
		MasqueradeAll      bool
		MasqueradeBit      *int
		LocalhostNodePorts *bool
	}
	IPVS struct {
		Scheduler                             string
		TCPTimeout, TCPFinTimeout, UDPTimeout metav1.Duration
	}
}

// conntrackConfig has nil for what is left to kube-proxy's default.
type conntrackConfig struct {
	MaxPerCore, Min                            *int
	TCPEstablishedTimeout, TCPCloseWaitTimeout *metav1.Duration
	UDPTimeout, UDPStreamTimeout               metav1.Duration
}

const proxyKind = "KubeProxyConfiguration"

// parseProxyConfig finds kube-proxy's among a file's documents. A kubeadm file with none asks for its defaults.
func parseProxyConfig(text []byte) (c proxyConfig, err error) {
	reader, found := utilyaml.NewYAMLReader(bufio.NewReader(bytes.NewReader(text))), false
	for {
		document, err := reader.Read()
		if errors.Is(err, io.EOF) {
			return c, nil
		}
		var head metav1.TypeMeta
		if err := cmp.Or(err, yaml.Unmarshal(document, &head)); err != nil {
			return c, err
		}
		switch {
		case head.Kind == proxyKind && found:
			return c, errors.New("it has two documents of the kind " + proxyKind)
		case head.Kind == proxyKind:
			found = true
			if err := yaml.Unmarshal(document, &c); err != nil {
				return c, err
			}
		case strings.HasPrefix(head.APIVersion, "kubeadm.k8s.io/"):
			c.Kind = proxyKind
		}
	}
}

// ReadProxyConfig turns kube-proxy's config into settings.
func (r *Report) ReadProxyConfig(text []byte) error {
	c, err := parseProxyConfig(text)
	if err != nil {
		return fmt.Errorf("kube-proxy's config: %w", err)
	}
	c.Mode = cmp.Or(c.Mode, foreign.ProxyIPTables)
	if c.Kind != proxyKind || !slices.Contains([]foreign.ProxyMode{foreign.ProxyIPTables, foreign.ProxyNFTables, foreign.ProxyIPVS}, c.Mode) {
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
	r.readConntrack(c.Conntrack)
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
	r.noteDropped(c)
	return nil
}

func (r *Report) readConntrack(c conntrackConfig) {
	if c.MaxPerCore != nil {
		r.Settings["conntrack-max-per-core"] = strconv.Itoa(*c.MaxPerCore)
	}
	// With a maxPerCore of 0, kube-proxy leaves the limit alone whatever the minimum.
	if c.Min != nil && *c.Min > 0 && (c.MaxPerCore == nil || *c.MaxPerCore > 0) {
		r.Settings["conntrack-min"] = strconv.Itoa(*c.Min)
	}
	if c.TCPEstablishedTimeout != nil {
		r.Settings["conntrack-tcp-timeout-established"] = c.TCPEstablishedTimeout.Duration.String()
	}
	if c.TCPCloseWaitTimeout != nil {
		r.Settings["conntrack-tcp-timeout-close-wait"] = c.TCPCloseWaitTimeout.Duration.String()
	}
	if d := c.UDPTimeout.Duration; d != 0 {
		r.Settings["conntrack-udp-timeout"] = d.String()
	}
	if d := c.UDPStreamTimeout.Duration; d != 0 {
		r.Settings["conntrack-udp-timeout-stream"] = d.String()
	}
}

// noteDropped names what twill has no setting for.
func (r *Report) noteDropped(c proxyConfig) {
	const usualBit = 14
	if c.IPTables.MasqueradeAll || c.NFTables.MasqueradeAll {
		add(&r.Warnings, "masqueradeAll has no equal: endpoints will see the addresses of their client pods.")
	}
	for _, bit := range []*int{c.IPTables.MasqueradeBit, c.NFTables.MasqueradeBit} {
		if bit != nil && *bit != usualBit {
			add(&r.Warnings, "masqueradeBit is not carried over. Twill uses the bits 0x70; if another program has those, set mark-mask.")
		}
	}
	if c.DetectLocalMode != "" && c.DetectLocalMode != "ClusterCIDR" {
		add(&r.Warnings, "detectLocalMode %q is not carried over: twill knows pods by their addresses.", c.DetectLocalMode)
	}
	if t := c.IPVS; c.Mode == foreign.ProxyIPVS && cmp.Or(t.TCPTimeout.Duration, t.TCPFinTimeout.Duration, t.UDPTimeout.Duration) != 0 {
		add(&r.Warnings, "The ipvs timeouts are not carried over. Twill raises that of TCP to 24 hours, and leaves the others to the kernel.")
	}
}

// noteProxyFlags names the tuning on kube-proxy's command line, where distributions without its ConfigMap keep it.
func (r *Report) noteProxyFlags(c *corev1.Container) {
	tuning := []string{"--conntrack-", "--ipvs-", "--masquerade-all", "--nodeport-addresses", "--metrics-bind-address", "--healthz-bind-address"}
	for _, word := range strings.Fields(strings.Join(slices.Concat(c.Command, c.Args), " ")) {
		if slices.ContainsFunc(tuning, func(start string) bool { return strings.HasPrefix(word, start) }) {
			add(&r.Warnings, "kube-proxy's flag %s is not carried over. If `twill daemon --help` lists it, add it to the settings.", word)
		}
	}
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
