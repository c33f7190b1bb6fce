package pods

import (
	"cmp"
	"fmt"
	"math"
	"net/netip"
	"strings"
)

// A PortMapping is a host port as CNI has it.
type PortMapping struct {
	HostPort      int    `json:"hostPort"`
	ContainerPort int    `json:"containerPort"`
	Protocol      string `json:"protocol"`
	HostIP        string `json:"hostIP"`
}

// Mappings returns host ports as CNI has them.
func Mappings(ports []HostPort) (mappings []PortMapping) {
	for _, p := range ports {
		hostIP, _ := p.HostIP.MarshalText() // It never fails, and gives "" for none.
		mappings = append(mappings, PortMapping{int(p.Port), int(p.PodPort), p.Protocol.String(), string(hostIP)})
	}
	return mappings
}

// Describe returns the name and labels that each runtime has its own way to pass.
func Describe(env map[string]string) (name string, labels map[string]string) {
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
	case namespace != "" && (namespace != name || env["K8S_POD_UID"] != ""): // podman gives the container's name as both, and no UID.
		return namespace + "/" + name, labels
	default:
		return cmp.Or(name, env["NERDCTL_CNI_DHCP_HOSTNAME"]), labels
	}
}

// Parse checks the mapping.
func (m PortMapping) Parse() (port HostPort, err error) {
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
