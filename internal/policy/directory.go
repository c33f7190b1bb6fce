package policy

import (
	"cmp"
	"iter"
	"net/netip"
	"slices"

	"k8s.io/apimachinery/pkg/selection"
)

// holders is some pods, by the addresses that are theirs.
type holders map[netip.Addr]*Pod

// A directory knows whose each address is, and finds the pods that a selector picks without looking at all.
type directory struct {
	// subnets holds the node's own. Only its local pods can have addresses there.
	subnets []netip.Prefix
	// claims holds the pods that say that they have an address. That is one, except for a while after its reuse.
	claims      map[netip.Addr][]*Pod
	namespaces  map[string]Labels
	byNamespace map[string]holders
	// byLabel is by key and then value, and has only the keys that a selector has asked for.
	byLabel map[string]map[string]holders
}

func newDirectory(subnets []netip.Prefix) directory {
	return directory{
		subnets:     subnets,
		claims:      map[netip.Addr][]*Pod{},
		namespaces:  map[string]Labels{},
		byNamespace: map[string]holders{},
		byLabel:     map[string]map[string]holders{},
	}
}

func (d *directory) isLocal(addr netip.Addr) bool {
	return slices.ContainsFunc(d.subnets, func(p netip.Prefix) bool { return p.Contains(addr) })
}

// holder returns the pod that has an address, or nil.
func (d *directory) holder(addr netip.Addr) *Pod {
	claims := d.claims[addr]
	if len(claims) == 0 {
		return nil
	}
	return slices.MaxFunc(claims, func(a, b *Pod) int {
		return cmp.Or(a.Created.Compare(b.Created), a.Compare(b.ID))
	})
}

// replace puts one state of a pod in the place of another. Either may be nil. It reports each address that changes
// hands, with the pod that had it.
func (d *directory) replace(old, now *Pod, local bool, moved func(addr netip.Addr, from *Pod)) {
	edit := func(pod *Pod, change func([]*Pod) []*Pod) {
		if pod == nil {
			return
		}
		for _, addr := range pod.Addrs {
			if !local && d.isLocal(addr) {
				continue
			}
			from := d.holder(addr)
			if d.claims[addr] = change(d.claims[addr]); len(d.claims[addr]) == 0 {
				delete(d.claims, addr)
			}
			if to := d.holder(addr); to != from {
				d.unindex(addr, from)
				d.index(addr, to)
				moved(addr, from)
			}
		}
	}
	edit(old, func(claims []*Pod) []*Pod { return slices.DeleteFunc(claims, func(p *Pod) bool { return p == old }) })
	edit(now, func(claims []*Pod) []*Pod { return append(claims, now) })
}

func (d *directory) index(addr netip.Addr, pod *Pod) {
	if pod == nil {
		return
	}
	enter(d.byNamespace, pod.Namespace, addr, pod)
	for _, label := range pod.Labels {
		if byValue := d.byLabel[label.Key]; byValue != nil {
			enter(byValue, label.Value, addr, pod)
		}
	}
}

func (d *directory) unindex(addr netip.Addr, pod *Pod) {
	if pod == nil {
		return
	}
	leave(d.byNamespace, pod.Namespace, addr)
	for _, label := range pod.Labels {
		leave(d.byLabel[label.Key], label.Value, addr)
	}
}

func enter(index map[string]holders, key string, addr netip.Addr, pod *Pod) {
	if index[key] == nil {
		index[key] = holders{}
	}
	index[key][addr] = pod
}

func leave(index map[string]holders, key string, addr netip.Addr) {
	if delete(index[key], addr); len(index[key]) == 0 {
		delete(index, key)
	}
}

// picks reports whether a selector picks a pod, which may be nil.
func (d *directory) picks(s *PodSelector, pod *Pod) bool {
	return pod != nil && d.picksNamespace(s, pod.Namespace) && s.Pods.Matches(&pod.Labels)
}

func (d *directory) picksNamespace(s *PodSelector, name string) bool {
	if name == "" || s.Namespace != "" && s.Namespace != name {
		return false
	}
	return len(s.Namespaces) == 0 || s.Namespaces.Matches(namespaceLabels{name, d.namespaces[name]})
}

// picked yields each address of the pods that a selector picks.
func (d *directory) picked(s *PodSelector) iter.Seq2[netip.Addr, *Pod] {
	return func(yield func(netip.Addr, *Pod) bool) {
		for _, some := range d.candidates(s) {
			for addr, pod := range some {
				if d.picks(s, pod) && !yield(addr, pod) {
					return
				}
			}
		}
	}
}

// candidates returns the shortest of the lists that must hold all pods that a selector picks.
func (d *directory) candidates(s *PodSelector) (shortest []holders) {
	if s.Namespace != "" {
		shortest = []holders{d.byNamespace[s.Namespace]}
	} else {
		for name, some := range d.byNamespace {
			if d.picksNamespace(s, name) {
				shortest = append(shortest, some)
			}
		}
	}
	for _, r := range s.Pods {
		if op := r.Operator(); op != selection.In && op != selection.Equals && op != selection.DoubleEquals {
			continue
		}
		var labelled []holders
		for value := range r.Values() {
			labelled = append(labelled, d.withLabel(r.Key())[value])
		}
		if count(labelled) < count(shortest) {
			shortest = labelled
		}
	}
	return shortest
}

func count(lists []holders) (n int) {
	for _, list := range lists {
		n += len(list)
	}
	return n
}

// withLabel returns the pods that have a label, by its value.
func (d *directory) withLabel(key string) map[string]holders {
	if byValue := d.byLabel[key]; byValue != nil {
		return byValue
	}
	byValue := map[string]holders{}
	for _, some := range d.byNamespace {
		for addr, pod := range some {
			if value, ok := pod.Labels.Lookup(key); ok {
				enter(byValue, value, addr, pod)
			}
		}
	}
	d.byLabel[key] = byValue
	return byValue
}
