package kube

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"

	"sigs.k8s.io/yaml"

	"twill/internal/kubeapi"
	"twill/subnet"
)

const (
	// fileInterval is how soon a change to the config's file counts.
	fileInterval = 2 * time.Second
	// mapInterval is how often other programs' ConfigMaps are read again.
	mapInterval = 10 * time.Minute
)

// A Network is a network config, and where it was found.
type Network struct {
	Text   []byte
	Origin string
}

// ConfigMaps is what other programs' ConfigMaps say of the pod network.
type ConfigMaps struct {
	// Flannel is its net-conf.json, and KubeProxy its whole config.
	Flannel, KubeProxy string
	kubeadm            string
}

// ReadConfigMaps reads those that exist.
func ReadConfigMaps(ctx context.Context, api *kubeapi.Client) (m ConfigMaps, err error) {
	for _, entry := range []struct {
		into                 *string
		namespace, name, key string
	}{
		{&m.Flannel, "kube-flannel", "kube-flannel-cfg", "net-conf.json"},
		{&m.Flannel, "kube-system", "kube-flannel-cfg", "net-conf.json"},
		{&m.kubeadm, "kube-system", "kubeadm-config", "ClusterConfiguration"},
		{&m.KubeProxy, "kube-system", "kube-proxy", "config.conf"},
	} {
		if *entry.into == "" && err == nil {
			*entry.into, err = api.ConfigMap(ctx, entry.namespace, entry.name, entry.key)
		}
	}
	return m, err
}

// WatchNetwork reports the network config and each change to it, until the context ends. The first
// comes once the node's own Node is known. report hears why there is no current one, and nil once there is.
func (r *Registry) WatchNetwork(ctx context.Context, apply func(Network), report func(error)) {
	var (
		last Network
		maps ConfigMaps
		read time.Time
	)
	for ctx.Err() == nil {
		v := r.view()
		network, err := r.readNetworkFile()
		if err = cmp.Or(err, v.stale); err == nil && v.nodes != nil && network.Text == nil && time.Since(read) > mapInterval {
			if maps, err = ReadConfigMaps(ctx, r.api); err == nil {
				read = time.Now()
			}
		}
		if err == nil && v.nodes != nil {
			network, err = r.settle(v, network, maps)
		}
		if err == nil && v.nodes != nil && !bytes.Equal(network.Text, last.Text) {
			last = network
			apply(network)
		}
		if err != nil || v.nodes != nil {
			report(err)
		}
		pause, cancel := context.WithTimeout(ctx, fileInterval)
		v.await(pause)
		cancel()
	}
}

func (r *Registry) readNetworkFile() (Network, error) {
	text, err := os.ReadFile(r.config.NetworkFile)
	if text = bytes.TrimSpace(bytes.TrimPrefix(text, []byte("\ufeff"))); errors.Is(err, fs.ErrNotExist) || err == nil && len(text) == 0 {
		return Network{}, nil
	}
	return Network{text, r.config.NetworkFile}, err
}

// settle completes the config that the operator gave, which may be none, or only a backend.
func (r *Registry) settle(v view, given Network, maps ConfigMaps) (Network, error) {
	self := v.nodes[r.config.Node]
	if self == nil {
		return given, r.errNoNode()
	}
	var adopted string
	if given.Text == nil {
		switch text := cmp.Or(maps.Flannel, v.adoptedByAny()); text {
		case "":
			given.Text = []byte("{}")
		case withheld:
			return given, errors.New("flannel's ConfigMap is gone, and twill kept no copy since it held a PSK; put its net-conf.json in twill's ConfigMap")
		default:
			given, adopted = Network{[]byte(text), "flannel's config"}, publishable(text)
		}
	}
	r.edit(func() bool { r.adopted, adopted = adopted, r.adopted; return r.adopted != adopted })
	network, err := complete(given, maps, v.nodes)
	if errors.Is(err, errNoRange) {
		err = fmt.Errorf("Node %q has no pod CIDR; "+cidrRemedy, self.name, "10.244.0.0/16", self.name) //nolint:staticcheck // It names Kubernetes' kind.
		r.api.Warn(self.reference(), "NoPodSubnet", err.Error())
	}
	return network, err
}

// withheld stands for a config that may not go in an annotation, which many may read.
const withheld = "withheld, since it holds a PSK"

func publishable(text string) string {
	if strings.Contains(strings.ToLower(text), `"psk"`) {
		return withheld
	}
	return text
}

// adoptedByAny takes the oldest Node's word, so that all nodes agree.
func (v view) adoptedByAny() string {
	var oldest *node
	for _, n := range v.nodes {
		if n.adopted != "" && (oldest == nil || n.before(oldest)) {
			oldest = n
		}
	}
	if oldest == nil {
		return ""
	}
	return oldest.adopted
}

// ParseNetwork reads a network config as a node in Kubernetes does.
func ParseNetwork(text []byte) (subnet.Config, error) {
	network, err := complete(Network{text, "it"}, ConfigMaps{}, nil)
	if err != nil {
		return subnet.Config{}, err
	}
	return subnet.ParseConfig(network.Text)
}

var errNoRange = errors.New("nothing shows the pod network")

// complete adds the pod network to a config that lacks it, and drops the fields that divide the
// network, which is Kubernetes' to do.
func complete(given Network, maps ConfigMaps, nodes map[string]*node) (Network, error) {
	var fields map[string]json.RawMessage
	if err := json.Unmarshal(given.Text, &fields); err != nil || fields == nil {
		return given, fmt.Errorf(`%s is not a JSON object such as {"Network":"10.244.0.0/16","Backend":{"Type":"vxlan"}}`, given.Origin)
	}
	has := map[string]bool{}
	for name := range fields {
		lower := strings.TrimPrefix(strings.ToLower(name), "ipv6")
		if has[lower] = true; strings.HasPrefix(lower, "subnet") {
			delete(fields, name)
		}
	}
	if !has["network"] {
		var ranges []netip.Prefix
		if ranges, given.Origin = findRanges(maps, nodes); len(ranges) == 0 {
			return given, errNoRange
		}
		fields["EnableIPv4"] = json.RawMessage("false")
		for _, p := range ranges {
			enable, field := "EnableIPv4", "Network"
			if p.Addr().Is6() {
				enable, field = "EnableIPv6", "IPv6Network"
			}
			fields[enable], fields[field] = json.RawMessage("true"), fmt.Appendf(nil, "%q", p)
		}
		if !has["backend"] {
			fields["Backend"] = fmt.Appendf(nil, `{"Type":%q}`, subnet.VXLAN)
		}
	}
	var err error
	given.Text, err = json.Marshal(fields)
	return given, err
}

func findRanges(maps ConfigMaps, nodes map[string]*node) (ranges []netip.Prefix, origin string) {
	var kubeadm struct{ Networking struct{ PodSubnet string } }
	var proxy struct{ ClusterCIDR string }
	// A config that cannot be read shows nothing.
	_, _ = yaml.Unmarshal([]byte(maps.kubeadm), &kubeadm), yaml.Unmarshal([]byte(maps.KubeProxy), &proxy)
	for _, found := range [][2]string{{kubeadm.Networking.PodSubnet, "kubeadm's config"}, {proxy.ClusterCIDR, "kube-proxy's config"}} {
		for text := range strings.SplitSeq(found[0], ",") {
			if p, err := netip.ParsePrefix(strings.TrimSpace(text)); err == nil {
				ranges = append(ranges, p.Masked())
			}
		}
		if len(ranges) > 0 {
			return ranges, found[1]
		}
	}
	return enclose(nodes), "a guess from the Nodes' pod CIDRs"
}

// enclose returns, for each family, the range of the usual size around the Nodes' subnets, widened
// until it holds them all.
func enclose(nodes map[string]*node) (ranges []netip.Prefix) {
	for _, n := range nodes {
		for _, s := range n.subnets {
			i := slices.IndexFunc(ranges, func(p netip.Prefix) bool { return p.Addr().Is4() == s.Addr().Is4() })
			if i < 0 {
				usual := map[bool]int{true: 16, false: 56}[s.Addr().Is4()]
				i, ranges = len(ranges), append(ranges, netip.PrefixFrom(s.Addr(), usual).Masked())
			}
			for p := &ranges[i]; p.Bits() > 0 && (!p.Contains(s.Addr()) || p.Bits() >= s.Bits()); {
				*p = netip.PrefixFrom(p.Addr(), p.Bits()-1).Masked()
			}
		}
	}
	return ranges
}
