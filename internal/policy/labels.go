package policy

import (
	"cmp"
	"fmt"
	"slices"
	"unique"

	"k8s.io/apimachinery/pkg/labels"
)

// NameLabel is on every namespace, with the namespace's name as its value.
const NameLabel = "kubernetes.io/metadata.name"

// A Label is a key with its value.
type Label struct{ Key, Value string }

// Labels is sorted by key. It takes a fraction of a map's memory, which counts with every pod of a cluster on each node.
type Labels []Label

// LabelsOf returns those of a map. Equal texts share their memory.
func LabelsOf(m map[string]string) Labels {
	if len(m) == 0 {
		return nil
	}
	all := make(Labels, 0, len(m))
	for key, value := range m {
		all = append(all, Label{unique.Make(key).Value(), unique.Make(value).Value()})
	}
	slices.SortFunc(all, func(a, b Label) int { return cmp.Compare(a.Key, b.Key) })
	return all
}

// Map is the reverse of LabelsOf.
func (l Labels) Map() map[string]string {
	m := make(map[string]string, len(l))
	for _, label := range l {
		m[label.Key] = label.Value
	}
	return m
}

// Lookup implements labels.Labels.
func (l Labels) Lookup(key string) (value string, exists bool) {
	for _, label := range l {
		if label.Key == key {
			return label.Value, true
		}
	}
	return "", false
}

// Has implements labels.Labels.
func (l Labels) Has(key string) bool {
	_, exists := l.Lookup(key)
	return exists
}

// Get implements labels.Labels.
func (l Labels) Get(key string) string {
	value, _ := l.Lookup(key)
	return value
}

// A Selector matches the labels that meet all of its requirements, so an empty one matches all.
type Selector labels.Requirements

// Matches reports whether the selector picks some labels.
func (s Selector) Matches(l labels.Labels) bool {
	for i := range s {
		if !s[i].Matches(l) {
			return false
		}
	}
	return true
}

// String is in the form of kubectl's --selector.
func (s Selector) String() string { return labels.Requirements(s).String() }

// A PodSelector picks pods by their own labels and their namespace's.
type PodSelector struct {
	// Namespace, if set, is the only one whose pods are picked.
	Namespace  string
	Namespaces Selector
	Pods       Selector
}

// String is equal for selectors that are written alike.
func (s *PodSelector) String() string {
	return fmt.Sprintf("namespace %q with {%s}, pods with {%s}", s.Namespace, s.Namespaces, s.Pods)
}

// namespaceLabels is those of a namespace, with its NameLabel.
type namespaceLabels struct {
	name   string
	stated Labels
}

func (n namespaceLabels) Lookup(key string) (value string, exists bool) {
	if key == NameLabel {
		return n.name, true
	}
	return n.stated.Lookup(key)
}

func (n namespaceLabels) Has(key string) bool { return key == NameLabel || n.stated.Has(key) }

func (n namespaceLabels) Get(key string) string {
	value, _ := n.Lookup(key)
	return value
}
