package plugin

import (
	"cmp"
	"encoding/json"
	"fmt"
	"math"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/cni/pkg/version"

	"twill/internal/layout"
	"twill/internal/pods"
)

// config is the plugin's entry in the network list, with what the runtime adds for one call.
type config struct {
	types.PluginConf
	layout.PluginDirs

	RuntimeConfig struct {
		IPs          []string      `json:"ips"`
		MAC          string        `json:"mac"`
		PortMappings []portMapping `json:"portMappings"`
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
}

type portMapping struct {
	HostPort      int    `json:"hostPort"`
	ContainerPort int    `json:"containerPort"`
	Protocol      string `json:"protocol"`
	HostIP        string `json:"hostIP"`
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
	name      string
	labels    map[string]string
	addrs     []netip.Addr
	mac       net.HardwareAddr
	hostPorts []pods.HostPort
}

// request joins the three places that CNI has for arguments. Keys of other plugins are ignored.
func (c *config) request(cniArgs string) (r request, err error) {
	env := map[string]string{}
	for pair := range strings.SplitSeq(cniArgs, ";") {
		key, value, _ := strings.Cut(pair, "=")
		env[key] = value
	}
	r.name, r.labels = describe(env)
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
		port, err := m.parse()
		if err != nil {
			return r, fmt.Errorf("host port %d: %w", m.HostPort, err)
		}
		r.hostPorts = append(r.hostPorts, port)
	}
	return r, nil
}

// describe returns the name and labels that each runtime has its own way to pass.
func describe(env map[string]string) (name string, labels map[string]string) {
	labels = map[string]string{}
	for arg, label := range map[string]string{"NOMAD_JOB_ID": "nomad.job", "NOMAD_GROUP_NAME": "nomad.group", "NOMAD_NAMESPACE": "nomad.namespace"} {
		if env[arg] != "" {
			labels[label] = env[arg]
		}
	}
	for pair := range strings.SplitSeq(env["TWILL_LABELS"], ",") {
		if key, value, _ := strings.Cut(pair, "="); key != "" {
			labels[key] = value
		}
	}
	switch name, namespace := env["K8S_POD_NAME"], env["K8S_POD_NAMESPACE"]; {
	case env["NOMAD_JOB_ID"] != "":
		return env["NOMAD_JOB_ID"] + "." + env["NOMAD_GROUP_NAME"], labels
	case namespace != "" && namespace != name: // podman gives the container's name as both.
		return namespace + "/" + name, labels
	default:
		return cmp.Or(name, env["NERDCTL_CNI_DHCP_HOSTNAME"]), labels
	}
}

func (m portMapping) parse() (port pods.HostPort, err error) {
	if min(m.HostPort, m.ContainerPort) < 1 || max(m.HostPort, m.ContainerPort) > math.MaxUint16 {
		return port, fmt.Errorf("it and its container port, %d, must be from 1 to 65535", m.ContainerPort)
	}
	port.Port, port.PodPort = uint16(m.HostPort), uint16(m.ContainerPort)
	if m.HostIP != "" {
		addr, err := netip.ParseAddr(m.HostIP)
		if err != nil || addr.Zone() != "" {
			return port, fmt.Errorf("hostIP %q is not an IP address", m.HostIP)
		}
		port.HostIP = addr.Unmap()
	}
	return port, port.Protocol.UnmarshalText([]byte(cmp.Or(m.Protocol, "tcp")))
}
