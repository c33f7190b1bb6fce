package migrate

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"twill/internal/control/kubeapi"
)

// A Stage is how far a cluster's takeover has come.
type Stage string

// The stages, in order.
const (
	NotStarted Stage = "not-started"
	// UnderWay is a cluster with twill installed, and nodes that do not run it.
	UnderWay Stage = "under-way"
	// AllMoved is one whose nodes all run twill, and can still be handed back.
	AllMoved Stage = "all-moved"
	// Finished is one that has no DaemonSet of flannel or kube-proxy left.
	Finished Stage = "finished"
)

// nodeLabel chooses what runs on a node.
const nodeLabel = "twill"

// progress is what the cluster shows of a takeover.
type progress struct {
	// twill is the daemon's DaemonSet, if it is installed.
	twill *daemonSet
	// old holds the DaemonSets that twill replaces.
	old        []daemonSet
	hasFlannel bool
	// hasProxyConfig says that kube-proxy's ConfigMap is there, which makes kubeadm's upgrades bring it back.
	hasProxyConfig bool
	// moved and left name the Linux nodes that run twill and those that do not. Some of the latter are unlabelled.
	moved, left, unlabelled []string
}

func (p *progress) sortNodes(nodes []corev1.Node) {
	for _, n := range nodes {
		if !isLinux(n) {
			continue
		}
		label, labelled := n.Labels[nodeLabel]
		barred := slices.Contains([]string{"off", "back", "reset"}, label)
		// The condition can be turned off. Then only flannel's absence shows that twill has the node.
		if !barred && (kubeapi.SaysTwillIsUp(&n) || p.twill != nil && !p.hasFlannel) {
			p.moved = append(p.moved, n.Name)
			continue
		}
		p.left = append(p.left, n.Name)
		if !labelled {
			p.unlabelled = append(p.unlabelled, n.Name)
		}
	}
}

func (p *progress) stage() Stage {
	switch {
	case p.twill == nil && len(p.moved) == 0:
		return NotStarted
	case len(p.left) > 0:
		return UnderWay
	case len(p.old) > 0:
		return AllMoved
	}
	return Finished
}

// planSteps adds the steps that remain. One that is done is left out, since to repeat it could stop twill.
func (r *Report) planSteps(p *progress) {
	r.Stage = p.stage()
	step := func(text string, commands ...string) { r.Steps = append(r.Steps, Step{text, commands}) }
	var fence, remove []string
	for _, d := range p.old {
		if !d.isFenced() {
			fence = append(fence, d.kubectl("patch")+" -p '"+d.fencePatch()+"'")
		}
		remove = append(remove, d.kubectl("delete"))
	}
	switch {
	case r.Stage == NotStarted && len(p.unlabelled) == len(p.left):
		step("Keep twill off every node for now.", "kubectl label nodes --all twill=off")
	case len(p.unlabelled) > 0:
		step("Keep twill off the nodes that it does not have yet.",
			"kubectl label nodes "+strings.Join(p.unlabelled, " ")+" twill=off")
	}
	if len(fence) > 0 && len(p.left) > 0 {
		step("Keep flannel and kube-proxy to the nodes that twill does not have. OnDelete stops this from restarting them.", fence...)
	}
	if p.twill == nil && len(p.left) > 0 {
		r.Steps = append(r.Steps, r.installStep())
	}
	if len(p.left) > 0 {
		step("Take over one node at a time, and wait until its twill pod is ready. These are left: "+quoted(p.left)+".",
			"kubectl label node NODE twill=on --overwrite")
	}
	if p.hasFlannel {
		step("To hand a node back, label it, and wait until its twill-back pod is ready.",
			"kubectl label node NODE twill=back --overwrite")
	}
	if p.hasProxyConfig {
		remove = append(remove, "kubectl -n kube-system delete configmap kube-proxy --ignore-not-found")
	}
	if len(remove) > 0 {
		step("When all nodes are done, remove the old programs. This ends the way back: no node can be handed back "+
			"until they are installed again, so first save them with `kubectl get -o yaml`.", remove...)
	}
	if p.hasProxyConfig {
		step("With kubeadm, keep upgrades from bringing kube-proxy back. They skip it once its ConfigMap is gone; "+
			"from 1.31 also add `proxy: {disabled: true}` to the ClusterConfiguration.",
			"kubectl -n kube-system edit configmap kubeadm-config")
	}
}

func (r *Report) installStep() Step {
	if !r.Helm {
		return Step{
			Text:     "Install twill, with any settings above in its ConfigMap. Nothing runs yet. For Helm's command, add --helm to this check.",
			Commands: []string{"kubectl apply -f manifests/twill.yaml -f manifests/twill-back.yaml"},
		}
	}
	command := "helm install twill manifests/chart -n kube-system --set back=true"
	if r.policyWaits {
		command += " --set networkPolicy=off"
	}
	// A setting is a number, a duration, a known word or addresses, so none holds a quote.
	for _, flag := range slices.Sorted(maps.Keys(r.Settings)) {
		command += fmt.Sprintf(" --set-literal 'settings.%s=%s'", flag, r.Settings[flag])
	}
	return Step{Text: "Install twill, with the settings above. Nothing runs yet.", Commands: []string{command}}
}
