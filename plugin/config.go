package plugin

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/cni/pkg/version"

	"twill/internal/node/layout"
	"twill/internal/node/pods"
)

// config is the plugin's entry in the network list, with what the runtime adds for one call.
type config struct {
	types.PluginConf
	layout.PluginDirs

	RuntimeConfig struct {
		IPs          []string           `json:"ips"`
		MAC          string             `json:"mac"`
		PortMappings []pods.PortMapping `json:"portMappings"`
	} `json:"runtimeConfig"`
	Args struct {
		CNI struct {
			IPs    []string                      `json:"ips"`
			MAC    string                        `json:"mac"`
			Labels []struct{ Key, Value string } `json:"labels"`
		} `json:"cni"`
	} `json:"args"`
	// Attachments is the name that the first runtimes with GC gave ValidAttachments.
	Attachments []types.GCAttachment `json:"cni.dev/attachments"`

	// runtime is set where the protocol tells it.
	runtime pods.Runtime
}

func parseConfig(data []byte) (*config, error) {
	c := new(config)
	if err := json.Unmarshal(data, c); err != nil {
		return nil, types.NewError(types.ErrDecodingFailure, "read the network config: "+err.Error(), "")
	}
	if err := version.ParsePrevResult(&c.PluginConf); err != nil {
		return nil, types.NewError(types.ErrDecodingFailure, err.Error(), "")
	}
	return c, nil
}

func (c *config) paths() layout.Paths {
	p := layout.Default()
	p.RunDir, p.StateDir, p.CNIDataDir = cmp.Or(c.RunDir, p.RunDir), cmp.Or(c.StateDir, p.StateDir), cmp.Or(c.DataDir, p.CNIDataDir)
	return p
}

// A request is what a runtime asks for one pod.
type request struct {
	runtime   pods.Runtime
	name, uid string
	labels    map[string]string
	addrs     []netip.Addr
	mac       net.HardwareAddr
	hostPorts []pods.HostPort
}

// request joins the three places that CNI has for arguments. Keys of other plugins are ignored.
func (c *config) request(a pods.Attachment, cniArgs string) (r request, err error) {
	env := map[string]string{}
	for pair := range strings.SplitSeq(cniArgs, ";") {
		key, value, _ := strings.Cut(pair, "=")
		env[key] = value
	}
	r.name, r.labels = pods.Describe(env)
	r.uid = env["K8S_POD_UID"]
	r.runtime = cmp.Or(c.runtime, runtimeOf(a, env))
	for _, label := range c.Args.CNI.Labels {
		r.labels[label.Key] = label.Value
	}
	for _, text := range slices.Concat(strings.FieldsFunc(env["IP"], func(r rune) bool { return r == ',' }), c.Args.CNI.IPs, c.RuntimeConfig.IPs) {
		bare, _, _ := strings.Cut(text, "/")
		addr, err := netip.ParseAddr(bare)
		if err != nil {
			return r, fmt.Errorf("the requested address %q is not an IP address", text)
		}
		r.addrs = append(r.addrs, addr.Unmap())
	}
	if text := cmp.Or(c.RuntimeConfig.MAC, c.Args.CNI.MAC, env["MAC"]); text != "" {
		if r.mac, _ = net.ParseMAC(text); len(r.mac) != 6 || r.mac[0]&1 != 0 {
			return r, fmt.Errorf("the requested MAC %q is not a unicast Ethernet address", text)
		}
	}
	for _, m := range c.RuntimeConfig.PortMappings {
		// Runtimes also list container ports that have no host port.
		if m.HostPort == 0 {
			continue
		}
		port, err := m.Parse()
		if err != nil {
			return r, fmt.Errorf("host port %d: %w", m.HostPort, err)
		}
		r.hostPorts = append(r.hostPorts, port)
	}
	return r, nil
}
