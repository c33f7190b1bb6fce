package kube

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"sigs.k8s.io/yaml"

	"twill/subnet"
)

// An object is one of JSON's. As in any network config, the case of its names does not matter.
type object map[string]json.RawMessage

// key returns a name as the object spells it, or as given.
func (o object) key(name string) string {
	for key := range o {
		if strings.EqualFold(key, name) {
			return key
		}
	}
	return name
}

func (o object) has(name string) bool { return o[o.key(name)] != nil }

func (o object) set(name, format string, args ...any) {
	o[o.key(name)] = fmt.Appendf(nil, format, args...)
}

// fill adds the fields that the object lacks.
func (o object) fill(from object) {
	for name, value := range from {
		if !o.has(name) {
			o[name] = value
		}
	}
}

// A draft is a network config that may lack its ranges or its backend's type.
type draft struct {
	top, backend object
	origin       string
}

func parseDraft(text, origin string) (*draft, error) {
	d := &draft{backend: object{}, origin: origin}
	err := json.Unmarshal([]byte(text), &d.top)
	if key := d.top.key("Backend"); d.top.has(key) {
		var backend object
		err = json.Unmarshal(d.top[key], &backend)
		d.backend.fill(backend)
		delete(d.top, key)
	}
	if err != nil || d.top == nil {
		return nil, fmt.Errorf(`%s is not a JSON object such as {"Network":"10.244.0.0/16","Backend":{"Type":"vxlan"}}`, origin)
	}
	return d, nil
}

func (d *draft) hasRanges() bool { return d.top.has("Network") || d.top.has("IPv6Network") }
func (d *draft) hasType() bool   { return d.backend.has("Type") }
func (d *draft) isWhole() bool   { return d.hasRanges() && d.hasType() }

// inherit takes what the draft lacks from flannel's config, in which no backend means udp.
func (d *draft) inherit(text string) error {
	flannel, err := parseDraft(text, "flannel's config")
	if err != nil {
		return err
	}
	if !d.hasRanges() {
		d.top.fill(flannel.top)
		d.origin = flannel.origin
	}
	if !d.hasType() {
		if len(flannel.backend) == 0 {
			flannel.backend.set("Type", "%q", subnet.UDP)
		}
		d.backend.fill(flannel.backend)
	}
	return nil
}

var errNoRange = errors.New("nothing shows the pod network")

// finish adds what is still lacking, and drops the fields that divide the network, which is Kubernetes' to do.
func (d *draft) finish(maps ConfigMaps, guess []netip.Prefix) (network Network, err error) {
	for name := range d.top {
		if strings.HasPrefix(strings.TrimPrefix(strings.ToLower(name), "ipv6"), "subnet") {
			delete(d.top, name)
		}
	}
	if !d.hasRanges() {
		var ranges []netip.Prefix
		if ranges, d.origin = findRanges(maps, guess); len(ranges) == 0 {
			return network, errNoRange
		}
		d.top.set("EnableIPv4", "false")
		for _, p := range ranges {
			enable, field := "EnableIPv4", "Network"
			if p.Addr().Is6() {
				enable, field = "EnableIPv6", "IPv6Network"
			}
			d.top.set(enable, "true")
			d.top.set(field, "%q", p)
		}
	}
	if !d.hasType() {
		d.backend.set("Type", "%q", subnet.VXLAN)
	}
	if d.top["Backend"], err = json.Marshal(d.backend); err == nil {
		network.Text, err = json.Marshal(d.top)
	}
	network.Origin = d.origin
	return network, err
}

// ParseNetwork reads flannel's network config as a node in Kubernetes does.
func ParseNetwork(text []byte) (subnet.Config, error) {
	d := &draft{top: object{}, backend: object{}}
	if err := d.inherit(string(text)); err != nil {
		return subnet.Config{}, err
	}
	network, err := d.finish(ConfigMaps{}, nil)
	if err != nil {
		return subnet.Config{}, err
	}
	return subnet.ParseConfig(network.Text)
}

func findRanges(maps ConfigMaps, guess []netip.Prefix) (ranges []netip.Prefix, origin string) {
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
	return guess, "a guess from the Nodes' pod CIDRs"
}
