package routing

import (
	"cmp"
	"net/netip"
	"slices"

	"twill/internal/linux/kernel"
	"twill/internal/netfilter/foreign"
	"twill/internal/node/layout"
	"twill/internal/node/pods"
	"twill/svc"
	"twill/svc/ipvs"
)

// Succeeding returns the engine whose traffic takes the path that kube-proxy's does, and whether
// kube-proxy serves node ports on 127.0.0.1.
func Succeeding(mode foreign.ProxyMode) (engine EngineName, loopback bool) {
	if mode == foreign.ProxyIPVS {
		return IPVS, false
	}
	on, _ := loopbackEverywhere.Get() // Without IPv4 it is off.
	return NFTables, mode == foreign.ProxyIPTables && on == 1
}

// replacesKubeProxy reports whether kube-proxy's rules are on the node, and twill's to remove.
func (r *Router) replacesKubeProxy() bool {
	return !r.evicted && r.config.Found.KubeProxy != "" && !r.config.KubeProxyRuns && r.engineName != Off
}

// adoptVirtualServers makes those of kube-proxy's IPVS mode ours, so that their connections go on.
func (r *Router) adoptVirtualServers() error {
	if !r.replacesKubeProxy() || r.config.Found.KubeProxy != foreign.ProxyIPVS {
		return nil
	}
	all, err := kernel.NodeAddresses()
	if err != nil {
		return err
	}
	bound := map[netip.Addr]bool{}
	for _, a := range all {
		bound[a.Prefix.Addr()] = bound[a.Prefix.Addr()] || a.Link.Name == layout.KubeIPVS
	}
	return ipvs.Adopt(r.config.Paths.StateDir, func(f svc.Frontend) bool { return bound[f.Addr.Addr()] || r.table.Lookup(f) != nil })
}

// evict removes the predecessors' rules, once ours do their work. What twill is told not to do stays theirs.
func (r *Router) evict() {
	if r.evicted {
		return
	}
	c := r.config
	p := foreign.Predecessors{KubeProxy: r.replacesKubeProxy(), FlannelMasquerade: c.Firewall.Masquerade, FlannelForward: c.ForwardRules}
	records, _ := pods.Running(c.Paths) // readPods reports those that cannot be read.
	for _, record := range slices.DeleteFunc(records, func(r pods.Record) bool { return len(r.HostPorts) == 0 }) {
		p.Portmap = append(p.Portmap, record.ContainerID)
	}
	var err error
	if p.KubeProxy || c.Found.Flannel || len(p.Portmap) > 0 {
		var found bool
		if found, err = foreign.Evict(p); found && err == nil {
			c.Log.Info("the rules that twill replaces are removed", "kubeProxy", p.KubeProxy, "flannel", c.Found.Flannel)
		}
	}
	if p.KubeProxy && err == nil {
		err = kernel.DeleteLink(layout.KubeIPVS)
	}
	r.evicted = err == nil
	r.notices.setNode("evict", cmp.Or(err, c.Found.Legacy))
}
