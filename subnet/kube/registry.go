// Package kube takes the network and the nodes' leases from Kubernetes, where flannel keeps them:
// subnets are the Nodes' pod CIDRs, and all else is in their annotations.
package kube

import (
	"cmp"
	"context"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"

	"twill/internal/control/kubeapi"
	"twill/subnet"
)

// Config is what a registry is made from.
type Config struct {
	Node string
	// Prefix starts the annotations. The default is FlannelPrefix.
	Prefix string
	// NetworkFile, if it exists, holds the network config.
	NetworkFile string
	// SetCondition has the Node's NetworkUnavailable condition cleared once it is ready.
	SetCondition bool
}

// A Registry is one node's view of all Nodes. It is safe for concurrent use.
type Registry struct {
	api    *kubeapi.Client
	config Config
	prefix prefix

	mu sync.Mutex
	// nodes is nil until they have been listed. Its values are never changed.
	nodes map[string]*node
	stale error
	// adopted is flannel's network config, if that is the one in force.
	adopted string
	ready   bool
	// changed is closed, and replaced, after any change to the above.
	changed chan struct{}
}

// New returns a registry that knows nothing until it is run.
func New(api *kubeapi.Client, c Config) *Registry {
	return &Registry{api: api, config: c, prefix: prefixOf(cmp.Or(c.Prefix, FlannelPrefix)), changed: make(chan struct{})}
}

// Run follows the Nodes until the context ends.
func (r *Registry) Run(ctx context.Context) {
	kubeapi.Informer[*corev1.Node, *node]{
		Group: r.api.Core, Resource: "nodes", Example: new(corev1.Node), Trim: r.prefix.trim, Apply: r.apply,
		Report: func(err error) {
			r.edit(func() bool { r.stale, err = err, r.stale; return r.stale != nil || err != nil })
		},
	}.Run(ctx, r.api)
}

func (r *Registry) edit(change func() (changed bool)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if change() {
		close(r.changed)
		r.changed = make(chan struct{})
	}
}

// apply wakes no one for a kubelet's heartbeat.
func (r *Registry) apply(c kubeapi.Change[*node]) {
	r.edit(func() bool {
		changed := c.Full || len(c.Deleted) > 0
		if c.Full {
			r.nodes = map[string]*node{}
		}
		for name, n := range c.Put {
			if !reflect.DeepEqual(r.nodes[name], n) {
				r.nodes[name], changed = n, true
			}
		}
		for _, name := range c.Deleted {
			delete(r.nodes, name)
		}
		return changed
	})
}

// A view is the registry at one moment.
type view struct {
	nodes   map[string]*node
	stale   error
	adopted string
	ready   bool
	changed <-chan struct{}
}

func (r *Registry) view() view {
	r.mu.Lock()
	defer r.mu.Unlock()
	return view{maps.Clone(r.nodes), r.stale, r.adopted, r.ready, r.changed}
}

// await reports whether the view has been overtaken before the context ended.
func (v view) await(ctx context.Context) bool {
	select {
	case <-ctx.Done():
	case <-v.changed:
	}
	return ctx.Err() == nil
}

// Watch reports the other nodes' leases and then each change, until the context ends. report hears
// why the news is stale, and nil once it is not.
func (r *Registry) Watch(ctx context.Context, apply func(subnet.Update), report func(error)) {
	var known map[netip.Prefix]*node
	for v := r.view(); ; v = r.view() {
		if v.nodes != nil {
			holders := v.holders(r.config.Node)
			if u := difference(known, holders); u.Full || len(u.Put)+len(u.Deleted) > 0 {
				apply(u)
			}
			known = holders
		}
		if report(v.stale); !v.await(ctx) {
			return
		}
	}
}

// holders returns the other nodes that run flannel or twill, by their first subnet.
func (v view) holders(self string) map[netip.Prefix]*node {
	holders := make(map[netip.Prefix]*node, len(v.nodes))
	for _, n := range v.nodes {
		if len(n.subnets) == 0 || n.name == self || n.notes["kube-subnet-manager"] == "" {
			continue
		}
		if rival := holders[n.subnets[0]]; rival == nil || n.before(rival) {
			holders[n.subnets[0]] = n
		}
	}
	return holders
}

func difference(before, now map[netip.Prefix]*node) subnet.Update {
	u := subnet.Update{Full: before == nil}
	for key, old := range before {
		if n := now[key]; n != old && len(old.lease().Blocks) > 0 && n.lease().Key() != old.lease().Key() {
			u.Deleted = append(u.Deleted, old.lease().Key())
		}
	}
	for key, n := range now {
		if n == before[key] {
			continue
		}
		if l := n.lease(); len(l.Blocks) > 0 && !reflect.DeepEqual(l, before[key].lease()) {
			u.Put = append(u.Put, l)
		}
	}
	return u
}

// Place returns what the node's own Node says of it.
func (r *Registry) Place() (p subnet.Place) {
	r.mu.Lock()
	n := r.nodes[r.config.Node]
	r.mu.Unlock()
	if n == nil {
		return p
	}
	both := func(key func(familyKeys) string) []netip.Addr {
		addrs := []netip.Addr{n.addr(key(keysOf(subnet.IPv4))), n.addr(key(keysOf(subnet.IPv6)))}
		return slices.DeleteFunc(addrs, func(a netip.Addr) bool { return !a.IsValid() })
	}
	return subnet.Place{
		Known: true, Zone: n.zone, Leaving: n.leaving, PublicIPs: both(func(k familyKeys) string { return k.overwrite }),
		// What peers already send to comes before the Node's own address, so that a takeover moves nothing.
		Uplinks: [][]netip.Addr{both(func(k familyKeys) string { return k.choice }), both(func(k familyKeys) string { return k.public }), n.addrs},
	}
}
