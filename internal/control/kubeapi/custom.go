package kubeapi

import (
	"encoding/json"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// The groups whose objects are read as Customs.
var (
	policyGroup     = schema.GroupVersion{Group: "policy.networking.k8s.io", Version: "v1alpha2"}
	extensionsGroup = schema.GroupVersion{Group: "apiextensions.k8s.io", Version: "v1"}
	customKinds     = map[schema.GroupVersion]string{policyGroup: "ClusterNetworkPolicy", extensionsGroup: "CustomResourceDefinition"}
)

// A Custom is an object whose spec is left as text. A definition may be newer than twill, and one object that does not
// fit twill's types must not keep the others from being read.
type Custom struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              json.RawMessage `json:"spec"`
}

// DeepCopyObject implements runtime.Object.
func (c *Custom) DeepCopyObject() runtime.Object {
	return &Custom{c.TypeMeta, *c.DeepCopy(), slices.Clone(c.Spec)}
}

type customList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata"`
	Items           []Custom `json:"items"`
}

func (l *customList) DeepCopyObject() runtime.Object {
	twin := &customList{TypeMeta: l.TypeMeta, ListMeta: *l.DeepCopy()}
	for i := range l.Items {
		twin.Items = append(twin.Items, *l.Items[i].DeepCopyObject().(*Custom))
	}
	return twin
}

func addCustomKinds(scheme *runtime.Scheme) {
	for group, kind := range customKinds {
		scheme.AddKnownTypeWithName(group.WithKind(kind), new(Custom))
		scheme.AddKnownTypeWithName(group.WithKind(kind+"List"), new(customList))
		metav1.AddToGroupVersion(scheme, group)
	}
}
