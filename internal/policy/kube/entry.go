package kube

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"sigs.k8s.io/json"
	"sigs.k8s.io/network-policy-api/apis/v1alpha2"

	"twill/internal/control/kubeapi"
	"twill/internal/policy"
	"twill/internal/policy/document"
)

// An entry is what is kept of a policy's object.
type entry struct {
	policy *policy.Policy
	uid    types.UID
	// fault is the text of its Event, if it needs one.
	fault string
}

func (e *entry) reference() corev1.ObjectReference {
	ref := corev1.ObjectReference{Namespace: e.policy.Namespace, Name: e.policy.Name, UID: e.uid}
	ref.APIVersion, ref.Kind = networkingv1.SchemeGroupVersion.String(), "NetworkPolicy"
	if e.policy.Tier != policy.Namespaced {
		ref.APIVersion, ref.Kind = v1alpha2.GroupVersion.String(), "ClusterNetworkPolicy"
	}
	return ref
}

// identity leaves out the metadata that is the API server's to judge.
func identity(o metav1.Object) metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: o.GetNamespace(), Name: o.GetName()}
}

func namespacedEntry(o *networkingv1.NetworkPolicy) *entry {
	p, mistakes := document.NetworkPolicy(&networkingv1.NetworkPolicy{ObjectMeta: identity(o), Spec: o.Spec})
	return &entry{policy: p, uid: o.UID, fault: describe(mistakes)}
}

func clusterEntry(o *kubeapi.Custom) *entry {
	d := &v1alpha2.ClusterNetworkPolicy{ObjectMeta: identity(o)}
	unknown, err := json.UnmarshalStrict(o.Spec, &d.Spec, json.DisallowUnknownFields)
	p, mistakes := document.ClusterNetworkPolicy(d)
	var unread field.ErrorList
	if err != nil {
		unread = append(unread, field.Forbidden(field.NewPath("spec"), "twill cannot read all of it: "+err.Error()))
		distrust(p, "")
	}
	for _, err := range unknown {
		var path string
		if at, ok := errors.AsType[json.FieldError](err); ok {
			path = at.FieldPath()
		}
		unread = append(unread, field.Forbidden(field.NewPath("spec", path), "twill does not know this field"))
		distrust(p, path)
	}
	if len(unknown) >= mostUnknownFields {
		distrust(p, "")
	}
	return &entry{policy: p, uid: o.UID, fault: describe(append(unread, mistakes...))}
}

// mostUnknownFields is where the decoder stops telling of them.
const mostUnknownFields = 100

// distrust keeps the rule at a path of the spec from allowing anything, or every rule if the path is in none. What
// could not be read there may have been meant to narrow it.
func distrust(p *policy.Policy, path string) {
	inRule := strings.HasPrefix(path, "ingress[") || strings.HasPrefix(path, "egress[")
	for _, way := range policy.Directions {
		doubted := func(r policy.Rule) bool {
			return !inRule || strings.HasPrefix(path, fmt.Sprintf("%s[%d]", way, r.Index))
		}
		p.Rules[way] = slices.DeleteFunc(p.Rules[way], func(r policy.Rule) bool { return doubted(r) && r.Action == policy.Accept })
		for i, r := range p.Rules[way] {
			if doubted(r) {
				p.Rules[way][i].Action = policy.Deny
			}
		}
	}
}

// describe words some mistakes alike on every node, so that they make one Event.
func describe(mistakes field.ErrorList) string {
	if len(mistakes) == 0 {
		return ""
	}
	slices.SortFunc(mistakes, func(a, b *field.Error) int { return cmp.Compare(a.Error(), b.Error()) })
	const most = 5
	var text strings.Builder
	for _, mistake := range mistakes[:min(len(mistakes), most)] {
		fmt.Fprintf(&text, "%.300s. ", mistake)
	}
	if more := len(mistakes) - most; more > 0 {
		fmt.Fprintf(&text, "There are %d more. ", more)
	}
	return text.String() + "Where the meaning is in doubt, twill allows nothing by this policy."
}
