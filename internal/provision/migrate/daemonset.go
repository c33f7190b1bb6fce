package migrate

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"twill/internal/control/kubeapi"
)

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

// container returns the first that has one of some names, or nil.
func (d daemonSet) container(names ...string) *corev1.Container {
	for _, c := range d.Spec.Template.Spec.Containers {
		if slices.Contains(names, c.Name) {
			return &c
		}
	}
	return nil
}

func (d daemonSet) kubectl(verb string) string {
	return fmt.Sprintf("kubectl -n %s %s daemonset %s", d.Metadata.Namespace, verb, d.Metadata.Name)
}

// terms returns the DaemonSet's requirements, of which a node must meet any one.
func (d daemonSet) terms() []corev1.NodeSelectorTerm {
	a := d.Spec.Template.Spec.Affinity
	if a == nil || a.NodeAffinity == nil || a.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution == nil {
		return []corev1.NodeSelectorTerm{{}}
	}
	return a.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms
}

func isFence(e corev1.NodeSelectorRequirement) bool { return e.Key == nodeLabel }

// isFenced reports whether the DaemonSet keeps off the nodes that twill has.
func (d daemonSet) isFenced() bool {
	return !slices.ContainsFunc(d.terms(), func(t corev1.NodeSelectorTerm) bool {
		return !slices.ContainsFunc(t.MatchExpressions, isFence)
	})
}

// fencePatch adds a requirement to each of the DaemonSet's own terms.
func (d daemonSet) fencePatch() string {
	fence := corev1.NodeSelectorRequirement{Key: nodeLabel, Operator: corev1.NodeSelectorOpIn, Values: []string{"off", "back"}}
	terms := slices.Clone(d.terms())
	for i, term := range terms {
		terms[i].MatchExpressions = append(slices.DeleteFunc(slices.Clone(term.MatchExpressions), isFence), fence)
	}
	text, _ := json.Marshal(terms) // Strings always can be.
	return `{"spec":{"updateStrategy":{"type":"OnDelete","rollingUpdate":null},"template":{"spec":{"affinity":{"nodeAffinity":` +
		`{"requiredDuringSchedulingIgnoredDuringExecution":{"nodeSelectorTerms":` + strings.ReplaceAll(string(text), "'", `\u0027`) + `}}}}}}}`
}
