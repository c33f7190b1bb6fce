package migrate

import (
	"cmp"
	"context"
	"net/netip"
	"strings"

	"go.yaml.in/yaml/v3"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"

	"twill/internal/control/kubeapi"
	policies "twill/internal/policy/kube"
	"twill/subnet"
	"twill/subnet/kube"
)

// A cluster is what a check reads from the API server.
type cluster struct {
	maps          kube.ConfigMaps
	nodes         []corev1.Node
	services      []corev1.Service
	serviceRanges []netip.Prefix
	daemonSets    []daemonSet
	policies      policies.Survey
	// keepsProxy says that twill is installed with its services off, so that kube-proxy must stay.
	keepsProxy bool
}

// CheckCluster adds what the API server shows, and the steps. It reads kube-proxy's config unless one was given.
func (r *Report) CheckCluster(ctx context.Context, api *kubeapi.Client) error {
	c, err := readCluster(ctx, api)
	if err == nil {
		r.checkCluster(c)
	}
	return err
}

func readCluster(ctx context.Context, api *kubeapi.Client) (_ *cluster, err error) {
	var (
		c        cluster
		nodes    corev1.NodeList
		services corev1.ServiceList
		ranges   networkingv1.ServiceCIDRList
	)
	if c.maps, err = kube.ReadConfigMaps(ctx, api); err != nil {
		return nil, err
	}
	if err := cmp.Or(
		api.Do(ctx, api.Core.Get().Resource("nodes"), &nodes),
		api.Do(ctx, api.Core.Get().Resource("services"), &services),
	); err != nil {
		return nil, err
	}
	c.nodes, c.services, c.policies = nodes.Items, services.Items, policies.TakeSurvey(ctx, api)
	_ = api.Do(ctx, api.Networking.Get().Resource("servicecidrs"), &ranges) // There are none before Kubernetes 1.33.
	for _, item := range ranges.Items {
		for _, text := range item.Spec.CIDRs {
			if prefix, err := netip.ParsePrefix(text); err == nil {
				c.serviceRanges = append(c.serviceRanges, prefix)
			}
		}
	}
	if c.daemonSets, err = listDaemonSets(ctx, api); err != nil {
		return nil, err
	}
	for _, d := range c.daemonSets {
		if d.container("twill") != nil {
			text, err := api.ConfigMap(ctx, d.Metadata.Namespace, "twill", "twill.yaml")
			mode, modeErr := api.ConfigMap(ctx, d.Metadata.Namespace, "twill-policy", "network-policy")
			c.keepsProxy, c.policies.On = setting(text, "services") == "off", cmp.Or(setting(text, "network-policy"), mode) == "on"
			return &c, cmp.Or(err, modeErr)
		}
	}
	return &c, nil
}

// setting returns a word of the daemon's config file, or "".
func setting(file, name string) string {
	var settings map[string]any
	_ = yaml.Unmarshal([]byte(file), &settings) // A daemon refuses such a file, and says why.
	word, _ := settings[name].(string)
	return word
}

func (r *Report) checkCluster(c *cluster) {
	if c.maps.KubeProxy != "" && len(r.Settings) == 0 && !c.keepsProxy {
		if err := r.ReadProxyConfig([]byte(c.maps.KubeProxy)); err != nil {
			add(&r.Warnings, "No settings were taken from %v.", err)
		}
	}
	r.checkPolicies(c)
	p := r.checkDaemonSets(c)
	r.planSteps(p)
	switch {
	case r.Stage == Finished:
		r.Changes = []string{}
		return
	case r.Stage == NotStarted && len(p.old) == 0:
		add(&r.Warnings, "No DaemonSet runs flannel or kube-proxy. If they run otherwise, as in k3s, stop them on each node when you label it.")
	case len(p.old) == 0:
		add(&r.Warnings, "Twill does not run on %s, and no DaemonSet of flannel or kube-proxy is left to serve them.", quoted(p.left))
	}
	var network subnet.Config
	// Once twill has nodes, it has a config, and flannel's may be gone.
	if c.maps.Flannel != "" || len(p.moved) == 0 {
		network = r.checkFlannel(c.maps.Flannel)
	}
	r.checkNodes(c.nodes, network)
	if !c.keepsProxy {
		r.noteDifferences(c, network)
	}
}

func (r *Report) checkFlannel(text string) subnet.Config {
	if text == "" {
		add(&r.Warnings, "Flannel's ConfigMap kube-flannel-cfg was not found. Copy its net-conf.json into twill's ConfigMap, or twill assumes vxlan with flannel's defaults.")
		return subnet.Config{Backend: subnet.BackendConfig{Type: subnet.VXLAN}}
	}
	config, err := kube.ParseNetwork([]byte(text))
	if err != nil {
		add(&r.Blockers, "Twill cannot run flannel's network config: %v.", err)
		return config
	}
	add(&r.Changes, "Twill takes flannel's network config: %v on %s.", config.Networks(), config.Backend.Type)
	if config.Backend.PSK != [subnet.KeySize]byte{} {
		add(&r.Warnings, "That config holds a PSK, so twill keeps no copy of it. Put it in twill's ConfigMap before you delete flannel's.")
	}
	if t := config.Backend.Type; t == subnet.UDP || t == subnet.WireGuard {
		add(&r.Warnings, "On %s, a node's packets to other nodes are lost from when flanneld stops until twill has started. Pods' TCP connections go on; those from the node itself or through its node ports break.", t)
	}
	return config
}

func (r *Report) checkNodes(nodes []corev1.Node, network subnet.Config) {
	var bare, foreign, other []string
	for _, n := range nodes {
		backend, managed := n.Annotations[kube.FlannelPrefix+"/backend-type"]
		switch {
		case !isLinux(n):
			foreign = append(foreign, n.Name)
		case n.Spec.PodCIDR == "":
			bare = append(bare, n.Name)
		case managed && network.Backend.Type != "" && cmp.Or(subnet.BackendType(backend), subnet.UDP) != network.Backend.Type:
			other = append(other, n.Name)
		}
	}
	if len(bare) > 0 {
		add(&r.Blockers, "These Nodes have no pod CIDR: %s. Start kube-controller-manager with --allocate-node-cidrs=true and --cluster-cidr.", quoted(bare))
	}
	if len(other) > 0 {
		add(&r.Blockers, "These Nodes run another backend than %s: %s. Give twill their net-conf.json.", network.Backend.Type, quoted(other))
	}
	if len(foreign) > 0 {
		add(&r.Warnings, "These Nodes do not run Linux, and keep flannel and kube-proxy: %s.", quoted(foreign))
	}
}

func isLinux(n corev1.Node) bool { return cmp.Or(n.Labels[corev1.LabelOSStable], "linux") == "linux" }

// checkDaemonSets finds twill's, those that it replaces, and those that it cannot.
func (r *Report) checkDaemonSets(c *cluster) *progress {
	p := &progress{hasProxyConfig: c.maps.KubeProxy != "" && !c.keepsProxy}
	for _, d := range c.daemonSets {
		switch name := d.Metadata.Name; {
		case d.container("calico-node", "cilium-agent", "kube-multus", "weave") != nil:
			add(&r.Blockers, "The DaemonSet %s/%s runs another CNI plugin than flannel's, whose pods twill cannot adopt.", d.Metadata.Namespace, name)
		case strings.Contains(name, "windows"):
		case d.container("twill") != nil:
			p.twill = &d
		case d.container("kube-flannel") != nil:
			p.old, p.hasFlannel = append(p.old, d), true
		case d.container("kube-proxy") != nil && !c.keepsProxy:
			p.old = append(p.old, d)
			r.noteProxyFlags(d.container("kube-proxy"))
		}
	}
	p.sortNodes(c.nodes)
	return p
}
