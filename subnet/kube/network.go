package kube

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"time"

	"twill/internal/control/kubeapi"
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
		var network Network
		given, err := r.readNetworkFile()
		if err = cmp.Or(err, v.stale); err == nil && v.listed && !given.isWhole() && time.Since(read) > mapInterval {
			if maps, err = ReadConfigMaps(ctx, r.api); err == nil {
				read = time.Now()
			}
		}
		if err == nil && v.listed {
			network, err = r.settle(v, given, maps)
		}
		if err == nil && v.listed && !bytes.Equal(network.Text, last.Text) {
			last = network
			apply(network)
		}
		if err != nil || v.listed {
			report(err)
		}
		pause, cancel := context.WithTimeout(ctx, fileInterval)
		v.await(pause)
		cancel()
	}
}

func (r *Registry) readNetworkFile() (*draft, error) {
	text, err := os.ReadFile(r.config.NetworkFile)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	return parseDraft(cmp.Or(strings.TrimSpace(strings.TrimPrefix(string(text), "\ufeff")), "{}"), r.config.NetworkFile)
}

// settle completes the config that the operator gave, which may be none, or a part of one.
func (r *Registry) settle(v view, d *draft, maps ConfigMaps) (Network, error) {
	self := v.self
	if self == nil {
		return Network{}, r.errNoNode()
	}
	var adopted string
	switch text := cmp.Or(maps.Flannel, v.adoptedByAny); {
	case text == "" || d.isWhole():
	case text != withheld:
		if err := d.inherit(text); err != nil {
			return Network{}, err
		}
		adopted = publishable(text)
	case !d.hasType():
		return Network{}, errors.New("flannel's ConfigMap is gone, and twill kept no copy since it held a PSK; put its net-conf.json in twill's ConfigMap")
	}
	r.edit(func(s *state) { s.adopted = adopted })
	network, err := d.finish(maps, v.guessedRanges)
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
