package migrate

import (
	"maps"
	"slices"
	"strings"

	"twill/internal/linux/bridge"
	"twill/internal/linux/kernel"
	"twill/internal/netfilter/foreign"
	"twill/internal/node/layout"
	"twill/internal/node/statefile"
	"twill/internal/provision/takeover"
)

// IsNode reports whether flannel has run on this machine.
func IsNode(p layout.Paths) bool { return statefile.Exists(p.SubnetFile) }

// CheckNode adds what only this machine can show.
func (r *Report) CheckNode(p layout.Paths) error {
	r.hasNode = statefile.Exists(p.Conflist())
	if r.hasNode {
		add(&r.Changes, "Twill already has this node.")
		return nil
	}
	found, err := foreign.Survey()
	if err != nil {
		return err
	}
	conf := takeover.ActiveConf(p)
	if err := conf.Obstacle(); err != nil {
		add(&r.Blockers, "On this node, %v.", err)
	}
	if found.Legacy != nil {
		add(&r.Blockers, "Twill could not remove this node's legacy iptables rules: %v. Install iptables-legacy.", found.Legacy)
	}
	for _, plugin := range conf.Plugins {
		if conf.IsFlannel() && plugin.Type != "flannel" && plugin.Type != "portmap" {
			add(&r.Changes, "This node keeps the chained plugin %q.", plugin.Type)
		}
	}
	if err := r.checkPods(p); err != nil {
		return err
	}
	if found.Flannel {
		add(&r.Changes, "This node's flannel rules are removed once twill's are in place.")
	}
	if found.KubeProxy != "" {
		r.noteMode(found.KubeProxy)
		add(&r.Changes, "This node's kube-proxy rules are removed once twill has programmed every service.")
	}
	if found.Policy != "" {
		add(&r.Warnings, "This node has a NetworkPolicy controller (%s). Its rules stay, and come before twill's.", found.Policy)
	}
	if kernel.Running(takeover.Flanneld)[takeover.Flanneld] {
		add(&r.Changes, "Twill waits on this node until flanneld has stopped.")
	}
	return nil
}

func (r *Report) checkPods(p layout.Paths) error {
	pods, err := takeover.FlannelPods(p)
	if err != nil {
		return err
	}
	hostPorts := 0
	for _, pod := range pods {
		hostPorts += len(pod.HostPorts)
	}
	add(&r.Changes, "Twill adopts this node's %s, its tunnel and subnet, and %d pods with %d host ports.", layout.Bridge, len(pods), hostPorts)
	ports, err := bridge.Ports()
	if unknown := len(ports) - len(pods); unknown > 0 {
		add(&r.Warnings, "%d pods on this node are not in the runtime's CNI cache. They go on working, and portmap keeps their host ports even after they end.", unknown)
	}
	return err
}

func (r *Report) noteMode(mode foreign.ProxyMode) {
	engine := "nftables"
	if mode == foreign.ProxyIPVS {
		engine = "ipvs"
		add(&r.Warnings, "From kube-proxy's IPVS mode, the connections that a node itself has open to a cluster IP break. Those of pods go on.")
	}
	add(&r.Changes, "Services move from kube-proxy's %s mode to the %s engine, whose traffic takes the same path.", mode, engine)
}

// WithoutCluster ends the report of a node from which no API server was asked.
func (r *Report) WithoutCluster() {
	running := kernel.Running("kubelet", "k3s-server", "k3s-agent", takeover.KubeProxy)
	if slices.Contains(slices.Collect(maps.Values(running)), true) {
		add(&r.Blockers, "This is a Kubernetes node, and with no kubeconfig its cluster was not checked. Give --kubeconfig-file, or run this where kubectl works.")
		return
	}
	if !r.hasNode {
		r.Steps = append(r.Steps, Step{
			Text:     "On one node at a time, stop flanneld, and start twill with the same flags.",
			Commands: []string{"systemctl disable --now flanneld", "twill daemon FLAGS"},
		})
	}
	r.Steps = append(r.Steps, Step{
		Text:     "To hand a node back, stop twill, run this, and start flanneld.",
		Commands: []string{"twill migrate --back"},
	})
}

func quoted(names []string) string {
	const most = 5
	if len(names) > most {
		names = append(names[:most:most], "and others")
	}
	return strings.Join(names, ", ")
}
