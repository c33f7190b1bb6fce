package migrate

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"twill/internal/control/kubeapi"
	"twill/subnet"
	"twill/subnet/kube"
)

// CheckCluster adds what the API server shows, and the steps. It reads kube-proxy's config unless one was given.
func (r *Report) CheckCluster(ctx context.Context, api *kubeapi.Client) error {
	maps, err := kube.ReadConfigMaps(ctx, api)
	if err != nil {
		return err
	}
	if maps.KubeProxy != "" && len(r.Settings) == 0 {
		if err := r.ReadProxyConfig([]byte(maps.KubeProxy)); err != nil {
			add(&r.Warnings, "No settings were taken from %v.", err)
		}
	}
	var (
		nodes    corev1.NodeList
		policies networkingv1.NetworkPolicyList
	)
	if err := cmp.Or(api.Do(ctx, api.Core.Get().Resource("nodes"), &nodes), api.Do(ctx, api.Networking.Get().Resource("networkpolicies"), &policies)); err != nil {
		return err
	}
	if len(policies.Items) > 0 {
		add(&r.Warnings, "The cluster has %d NetworkPolicies, which only such a controller enforces.", len(policies.Items))
	}
	r.checkNodes(nodes.Items, r.checkFlannel(maps.Flannel))
	sets, err := listDaemonSets(ctx, api)
	r.checkDaemonSets(sets)
	return err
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
		case cmp.Or(n.Labels[corev1.LabelOSStable], "linux") != "linux":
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

// daemonSet is the little that is read of one, which saves linking its API group.
type daemonSet struct {
	Metadata metav1.ObjectMeta
	Spec     struct{ Template corev1.PodTemplateSpec }
}

func listDaemonSets(ctx context.Context, api *kubeapi.Client) ([]daemonSet, error) {
	text, err := api.Core.Get().AbsPath("/apis/apps/v1/daemonsets").SetHeader("Accept", "application/json").DoRaw(ctx)
	if err != nil {
		return nil, api.Explain(err)
	}
	var list struct{ Items []daemonSet }
	err = json.Unmarshal(text, &list)
	return list.Items, err
}

func (r *Report) checkDaemonSets(sets []daemonSet) {
	var fence, remove []string
	for _, d := range sets {
		has := func(names ...string) bool {
			return slices.ContainsFunc(d.Spec.Template.Spec.Containers, func(c corev1.Container) bool { return slices.Contains(names, c.Name) })
		}
		switch name := d.Metadata.Name; {
		case has("calico-node", "cilium-agent", "kube-multus", "weave"):
			add(&r.Blockers, "The DaemonSet %s/%s runs another CNI plugin than flannel's, whose pods twill cannot adopt.", d.Metadata.Namespace, name)
		case has("kube-flannel", "kube-proxy") && !strings.Contains(name, "windows"):
			kubectl := fmt.Sprintf("kubectl -n %s %%s daemonset %s", d.Metadata.Namespace, name)
			fence, remove = append(fence, fmt.Sprintf(kubectl, "patch")+" -p '"+d.fencePatch()+"'"), append(remove, fmt.Sprintf(kubectl, "delete"))
		}
	}
	if len(fence) == 0 {
		add(&r.Warnings, "No DaemonSet runs flannel or kube-proxy. If they run otherwise, as in k3s, stop them on each node when you label it.")
	}
	r.Steps = []Step{
		{"Keep twill off every node for now.", []string{"kubectl label nodes --all twill=off"}},
		{"Keep flannel and kube-proxy to the nodes that twill does not have. OnDelete stops this from restarting them.", fence},
		{"Install twill, with any settings above in its ConfigMap. Nothing runs yet.", []string{"kubectl apply -f manifests/twill.yaml -f manifests/twill-back.yaml"}},
		{"Take over one node at a time, and wait until its twill pod is ready.", []string{"kubectl label node NODE twill=on --overwrite"}},
		{"To hand a node back, label it, and wait until its twill-back pod is ready.", []string{"kubectl label node NODE twill=back --overwrite"}},
		{"When all nodes are done, remove the old programs.", append(remove, "kubectl -n kube-system delete configmap kube-proxy --ignore-not-found")},
		{"With kubeadm, keep upgrades from bringing kube-proxy back. They skip it once its ConfigMap is gone; from 1.31 also add `proxy: {disabled: true}` to the ClusterConfiguration.",
			[]string{"kubectl -n kube-system edit configmap kubeadm-config"}},
	}
}

// fencePatch adds a requirement to each of the DaemonSet's own terms, of which a node must meet any one.
func (d daemonSet) fencePatch() string {
	terms := []corev1.NodeSelectorTerm{{}}
	if a := d.Spec.Template.Spec.Affinity; a != nil && a.NodeAffinity != nil && a.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution != nil {
		terms = a.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms
	}
	for i, term := range terms {
		others := slices.DeleteFunc(term.MatchExpressions, func(e corev1.NodeSelectorRequirement) bool { return e.Key == "twill" })
		terms[i].MatchExpressions = slices.Concat(others, []corev1.NodeSelectorRequirement{{Key: "twill", Operator: corev1.NodeSelectorOpIn, Values: []string{"off", "back"}}})
	}
	text, _ := json.Marshal(terms) // Strings always can be.
	return `{"spec":{"updateStrategy":{"type":"OnDelete","rollingUpdate":null},"template":{"spec":{"affinity":{"nodeAffinity":` +
		`{"requiredDuringSchedulingIgnoredDuringExecution":{"nodeSelectorTerms":` + strings.ReplaceAll(string(text), "'", `\u0027`) + `}}}}}}}`
}
