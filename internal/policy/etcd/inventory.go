package etcd

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"twill/internal/control/store"
	"twill/internal/ipmath"
	"twill/internal/policy"
	"twill/internal/reconcile/publish"
	"twill/internal/reconcile/unwind"
	"twill/subnet"
	leases "twill/subnet/etcd"
)

// hostnameLabel is the one label that a node has.
const hostnameLabel = "kubernetes.io/hostname"

func (s *Store) inventorySpan() store.Span {
	return store.Span{From: s.keys.Namespaces(), To: store.Folder(s.keys.Pods()).To}
}

// Inventory returns the namespaces, the nodes, and the pods that those have published. A pod's key is its node's id
// and its veth's name.
func (s *Store) Inventory(ctx context.Context) (*policy.Inventory, error) {
	held, _, err := leases.New(s.store).Census(ctx)
	if err != nil {
		return nil, err
	}
	kvs, _, err := s.store.List(ctx, s.inventorySpan())
	if err != nil {
		return nil, err
	}
	j := newJoin(s.keys, new(policy.Inventory))
	j.takeLeases(subnet.Update{Full: true, Put: held})
	j.takeKeys(store.Change{Full: true, Put: kvs})
	return j.to, nil
}

// WatchInventory keeps an inventory current, until the context ends. report hears why it is stale or incomplete, and
// nil once it is not.
func (s *Store) WatchInventory(ctx context.Context, to *policy.Inventory, report func(error)) {
	var wg sync.WaitGroup
	defer unwind.Wait(&wg)
	j := newJoin(s.keys, to)
	// The node's own watch of the leases reports what goes wrong with them.
	wg.Go(func() { leases.New(s.store).Watch(ctx, j.takeLeases, func(error) {}) })
	s.store.Mirror(ctx, s.inventorySpan(), func(c store.Change) {
		j.takeKeys(c)
		report(j.skipped())
	}, func(err error) {
		if err != nil {
			report(err)
		}
	})
}

// A join puts the published pods together with the leases, which say what addresses each node may speak for.
type join struct {
	keys store.Keys
	to   *policy.Inventory

	mu sync.Mutex
	// leases and claimed are nil until their first listings.
	leases  map[netip.Prefix]subnet.Lease
	claimed map[subnet.NodeID]map[string]*policy.Pod
	// subnets lacks the nodes of a release without policy. What they published before a downgrade is out of date.
	subnets map[subnet.NodeID][]netip.Prefix
	// unreadable holds the keys that were skipped, with the reason.
	unreadable map[string]error
}

func newJoin(keys store.Keys, to *policy.Inventory) *join {
	return &join{keys: keys, to: to, unreadable: map[string]error{}}
}

func (j *join) skipped() error {
	j.mu.Lock()
	defer j.mu.Unlock()
	if len(j.unreadable) == 0 {
		return nil
	}
	first := slices.Min(slices.Collect(maps.Keys(j.unreadable)))
	return fmt.Errorf("skipped %d of network policy's keys, such as %q: %w", len(j.unreadable), first, j.unreadable[first])
}

func (j *join) takeLeases(u subnet.Update) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if u.Full {
		j.leases, j.subnets = map[netip.Prefix]subnet.Lease{}, map[subnet.NodeID][]netip.Prefix{}
	}
	nodes := publish.Change[string, *policy.Node]{Put: map[string]*policy.Node{}, Extent: publish.Complete}
	var touched []subnet.NodeID
	forget := func(key netip.Prefix) {
		old := j.leases[key]
		delete(j.leases, key)
		delete(j.subnets, old.ID)
		touched, nodes.Deleted = append(touched, old.ID), append(nodes.Deleted, key.String())
	}
	for _, key := range u.Deleted {
		forget(key)
	}
	for _, l := range u.Put {
		forget(l.Key())
	}
	for _, l := range u.Put {
		j.leases[l.Key()], nodes.Put[l.Key().String()] = l, nodeOf(l)
		if l.Policy != "" {
			j.subnets[l.ID], touched = l.Subnets(), append(touched, l.ID)
		}
	}
	apply(&j.to.Nodes, nodes, u.Full)
	var pods []policy.ID
	for _, node := range touched {
		for veth := range j.claimed[node] {
			pods = append(pods, policy.ID{Namespace: string(node), Name: veth})
		}
	}
	j.publishPods(pods, u.Full)
}

func nodeOf(l subnet.Lease) *policy.Node {
	node := new(policy.Node)
	if l.Node != "" {
		node.Labels = policy.Labels{{Key: hostnameLabel, Value: l.Node}}
	}
	for _, b := range l.Blocks {
		node.Addrs = append(node.Addrs, b.PublicIP)
	}
	return node
}

func (j *join) takeKeys(c store.Change) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if c.Full {
		j.claimed = map[subnet.NodeID]map[string]*policy.Pod{}
		clear(j.unreadable)
	}
	namespaces := publish.Change[string, policy.Labels]{Put: map[string]policy.Labels{}, Extent: publish.Complete}
	var pods []policy.ID
	for _, key := range c.Deleted {
		delete(j.unreadable, key)
		if name, ok := strings.CutPrefix(key, j.keys.Namespaces()); ok {
			namespaces.Deleted = append(namespaces.Deleted, name)
		} else if id, ok := j.podKey(key); ok {
			j.claim(id, nil)
			pods = append(pods, id)
		}
	}
	for _, kv := range c.Put {
		var err error
		key := string(kv.Key)
		if name, ok := strings.CutPrefix(key, j.keys.Namespaces()); ok {
			namespaces.Put[name], err = j.decodeNamespace(name, kv.Value)
		} else if id, ok := j.podKey(key); ok {
			var pod *policy.Pod
			pod, err = decodePod(kv.Value)
			j.claim(id, pod)
			pods = append(pods, id)
		}
		delete(j.unreadable, key)
		if err != nil {
			j.unreadable[key] = err
		}
	}
	apply(&j.to.Namespaces, namespaces, c.Full)
	j.publishPods(pods, c.Full)
}

// decodeNamespace returns the last good labels with its error.
func (j *join) decodeNamespace(name string, value []byte) (policy.Labels, error) {
	n, err := namespaceFormat.Decode(value)
	if err != nil {
		lastGood, _ := j.to.Namespaces.Get(name)
		return lastGood, err
	}
	return policy.LabelsOf(n.Labels), nil
}

func decodePod(value []byte) (*policy.Pod, error) {
	if len(value) > largestPod {
		return nil, errors.New("the value is too large for a pod")
	}
	p, err := podFormat.Decode(value)
	if err != nil {
		return nil, err
	}
	model, _ := p.Model() // The pod's own node reports a bad label.
	return model, nil
}

func (j *join) podKey(key string) (policy.ID, bool) {
	rest, ok := strings.CutPrefix(key, j.keys.Pods())
	node, veth, _ := strings.Cut(rest, "/")
	return policy.ID{Namespace: node, Name: veth}, ok && veth != markerName
}

// claim takes nil for a pod that is gone.
func (j *join) claim(key policy.ID, pod *policy.Pod) {
	node := subnet.NodeID(key.Namespace)
	if j.claimed[node] == nil {
		j.claimed[node] = map[string]*policy.Pod{}
	}
	if j.claimed[node][key.Name] = pod; pod == nil {
		delete(j.claimed[node], key.Name)
	}
	if len(j.claimed[node]) == 0 {
		delete(j.claimed, node)
	}
}

// publishPods publishes some pods again. With full, they are all that there are.
func (j *join) publishPods(keys []policy.ID, full bool) {
	if j.leases == nil || j.claimed == nil {
		return
	}
	change := publish.Change[policy.ID, *policy.Pod]{Put: map[policy.ID]*policy.Pod{}, Deleted: keys, Extent: publish.Complete}
	for _, key := range keys {
		node := subnet.NodeID(key.Namespace)
		if pod := confine(j.claimed[node][key.Name], j.subnets[node]); pod != nil {
			change.Put[key] = pod
		}
	}
	apply(&j.to.Pods, change, full)
}

// confine returns a pod with only its addresses in some subnets, or nil if it has none there. So no node can give its
// labels to another node's pod, or to a host.
func confine(pod *policy.Pod, subnets []netip.Prefix) *policy.Pod {
	if pod == nil {
		return nil
	}
	foreign := func(addr netip.Addr) bool { return !ipmath.Within(subnets, addr) }
	if slices.ContainsFunc(pod.Addrs, foreign) {
		confined := *pod
		confined.Addrs = slices.DeleteFunc(slices.Clone(pod.Addrs), foreign)
		pod = &confined
	}
	if len(pod.Addrs) == 0 {
		return nil
	}
	return pod
}

func apply[K comparable, V any](m *publish.MapVar[K, V], c publish.Change[K, V], full bool) {
	if full {
		m.Replace(c.Put, c.Extent)
	} else {
		m.Apply(c)
	}
}
