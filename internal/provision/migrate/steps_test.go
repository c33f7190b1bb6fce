package migrate

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"twill/internal/control/kubeapi"
)

// clusterOf makes one from words. A DaemonSet is its container's name, with a + if it is fenced. A node is its
// label or "-", with a + if twill is up on it.
func clusterOf(sets, nodes string) *cluster {
	c := new(cluster)
	for word := range strings.FieldsSeq(sets) {
		name, fenced := strings.CutSuffix(word, "+")
		d := daemonSet{Metadata: metav1.ObjectMeta{Name: name, Namespace: "kube-system"}}
		pod := &d.Spec.Template.Spec
		pod.Containers = []corev1.Container{{Name: name}}
		if fenced {
			terms := []corev1.NodeSelectorTerm{{MatchExpressions: []corev1.NodeSelectorRequirement{{Key: nodeLabel}}}}
			pod.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
				RequiredDuringSchedulingIgnoredDuringExecution: &corev1.NodeSelector{NodeSelectorTerms: terms},
			}}
		}
		c.daemonSets = append(c.daemonSets, d)
	}
	for i, word := range strings.Fields(nodes) {
		label, up := strings.CutSuffix(word, "+")
		n := corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("n", i+1)}, Spec: corev1.NodeSpec{PodCIDR: "10.244.0.0/24"}}
		if label != "-" {
			n.Labels = map[string]string{nodeLabel: label}
		}
		if up {
			n.Status.Conditions = []corev1.NodeCondition{
				{Type: corev1.NodeNetworkUnavailable, Status: corev1.ConditionFalse, Reason: kubeapi.UpReason},
			}
		}
		c.nodes = append(c.nodes, n)
	}
	return c
}

func TestTheStepsFitTheStage(t *testing.T) {
	const fenced = "kube-flannel+ kube-proxy+ twill"
	for name, tc := range map[string]struct {
		sets, nodes string
		keepsProxy  bool
		stage       Stage
		// want has a part of each command, in order.
		want string
	}{
		"untouched": {sets: "kube-flannel kube-proxy", nodes: "- -", stage: NotStarted,
			want: "--all patch patch apply twill=on twill=back delete delete"},
		"installed too early": {sets: "kube-flannel kube-proxy twill", nodes: "- -", stage: UnderWay,
			want: "n2 patch patch twill=on twill=back delete delete"},
		"half way":          {sets: fenced, nodes: "on+ off", stage: UnderWay, want: "twill=on twill=back delete delete"},
		"one handed back":   {sets: fenced, nodes: "on+ back+", stage: UnderWay, want: "twill=on twill=back delete delete"},
		"all moved":         {sets: fenced, nodes: "on+ -+", stage: AllMoved, want: "twill=back delete delete"},
		"finished":          {sets: "twill", nodes: "on+ -+", stage: Finished},
		"with no condition": {sets: "twill", nodes: "- -", stage: Finished},
		"run by systemd":    {nodes: "-+ -+", stage: Finished},
		"only the network":  {sets: "kube-proxy twill", nodes: "-+ -+", keepsProxy: true, stage: Finished},
	} {
		r, c := NewReport(), clusterOf(tc.sets, tc.nodes)
		c.keepsProxy = tc.keepsProxy
		r.checkCluster(c)
		var commands []string
		for _, step := range r.Steps {
			commands = append(commands, step.Commands...)
			if strings.Contains(step.Commands[0], "delete") && !strings.Contains(step.Text, "ends the way back") {
				t.Errorf("%s: no warning in %q", name, step.Text)
			}
		}
		want := strings.Fields(tc.want)
		fits := r.Stage == tc.stage && len(commands) == len(want)
		for i := 0; fits && i < len(want); i++ {
			fits = strings.Contains(commands[i], want[i])
		}
		if !fits {
			t.Errorf("%s: at %s with %q, want %s with %q", name, r.Stage, commands, tc.stage, want)
		}
	}
}

func TestTheStepsWakeNoPolicy(t *testing.T) {
	for _, dormant := range [][]string{nil, {"shop/deny"}} {
		r, c := NewReport(), clusterOf("kube-flannel kube-proxy", "-")
		r.Helm, c.policies.Namespaced = true, dormant
		r.checkCluster(c)
		if steps := fmt.Sprint(r.Steps); strings.Contains(steps, "networkPolicy=off") != (dormant != nil) {
			t.Errorf("with the policies %v, the steps are %s", dormant, steps)
		}
	}
}

func TestOnlyTheDifferencesThatApplyAreNamed(t *testing.T) {
	c := clusterOf("kube-flannel kube-proxy", "-")
	c.serviceRanges = []netip.Prefix{netip.MustParsePrefix("10.96.0.0/16")}
	check := func(backend string, want map[string]bool) {
		t.Helper()
		r := NewReport()
		c.maps.Flannel = `{"Network":"10.244.0.0/16","Backend":{"Type":"` + backend + `"}}`
		r.checkCluster(c)
		for part, applies := range want {
			if text := strings.Join(r.Warnings, "\n"); strings.Contains(text, part) != applies {
				t.Errorf("%q is to be named: %t, in:\n%s", part, applies, text)
			}
		}
	}
	check("host-gw", map[string]bool{"node-source": true, "inside-address": false, "health-check-port": false})
	c.services = []corev1.Service{
		{ObjectMeta: metav1.ObjectMeta{Name: "plain"}},
		{ObjectMeta: metav1.ObjectMeta{Name: "odd"}, Spec: corev1.ServiceSpec{ExternalIPs: []string{"10.96.0.9"}, HealthCheckNodePort: 1}},
	}
	check("vxlan", map[string]bool{"node-source": true, "inside-address": true, "health-check-port": true, "/odd": true, "/plain": false})
}
