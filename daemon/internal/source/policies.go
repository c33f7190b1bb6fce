package source

import (
	"context"
	"sync"
	"time"

	"twill/internal/node/pods"
	"twill/internal/node/state"
	"twill/internal/policy"
	"twill/internal/policy/etcd"
	"twill/internal/reconcile/health"
	"twill/internal/reconcile/loop"
	"twill/internal/reconcile/publish"
)

// A PolicyWatcher is the part of a Store that has network policy. Each watch replaces what a map holds with its first
// listing, and changes nothing once it has returned.
type PolicyWatcher interface {
	WatchPolicies(ctx context.Context, to *policy.Policies, report func(error))
	WatchInventory(ctx context.Context, to *policy.Inventory, report func(error))
}

// PolicyInputs is what Policies reads.
type PolicyInputs struct {
	Store   PolicyWatcher
	StoreUp *publish.Value[bool]
	State   *state.Folder
	// Wanted is false on a node that has network policy turned off, which then watches and publishes nothing.
	Wanted *publish.Value[bool]
	// Enforces is false on a node that wants policy and cannot enforce it. In etcd, the node's record says so.
	Enforces *publish.Value[bool]
	// Pods is the node's own, by their veths' names.
	Pods *publish.Map[string, pods.Record]
}

// Policies publishes the network policies and, while there is one, the inventory. Each is unknown at first, and
// complete from the store's first listing on, whether or not the store stays in reach. While etcd has listed nothing
// and does not answer, each is what was saved, and partial; it stays unknown if its file is damaged.
type Policies struct {
	in        PolicyInputs
	policies  policy.Policies
	inventory policy.Inventory
	// exist says whether there is a policy, and mu orders the changes to it.
	mu    sync.Mutex
	exist publish.Var[bool]

	// saved is nil unless the store is etcd.
	saved                     *policySaver
	policyPart, inventoryPart *health.Part
	runs                      []func(context.Context) error
}

// NewPolicies returns one that has no policies until it is run.
func NewPolicies(env *loop.Env, in PolicyInputs) *Policies {
	p := &Policies{in: in, policyPart: env.Health.Warning("policies"), inventoryPart: env.Health.Warning("policies")}
	p.exist.Set(false)
	collectSoonerAmongMany(&p.inventory)
	p.policies.Notify(func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.exist.Set(p.policies.Len() > 0)
	})
	p.runs = append(p.runs,
		loop.NewTask(p.policyPart, p.watchPolicies, in.Wanted).Run,
		loop.NewTask(p.inventoryPart, p.watchInventory, &p.exist.Value).Run)
	if e, ok := in.Store.(*Etcd); ok {
		e.policy.support.follow(in.Wanted, in.Enforces)
		p.saved = newPolicySaver(env, in.State.Paths, &e.policy.documents.Map, &p.inventory)
		p.runs = append(p.runs, p.saved.Run, newPodPublisher(env, &e.policy, in).Run)
	}
	return p
}

// All holds the policies. One that cannot be read stays at its last good version.
func (p *Policies) All() *publish.Map[policy.ID, *policy.Policy] { return &p.policies.Map }

// Inventory is empty and unknown while there is no policy. Its readers must not change it.
func (p *Policies) Inventory() *policy.Inventory { return &p.inventory }

// Run works until the context ends.
func (p *Policies) Run(ctx context.Context) error { return loop.RunAll(ctx, p.runs...) }

// PodOf returns what policy knows of one of the node's pods, without Kubernetes.
func PodOf(r pods.Record) *policy.Pod {
	pod, _ := etcd.PodOf(r).Model() // The podPublisher reports a bad label.
	return pod
}

func (p *Policies) watchPolicies(ctx context.Context) error {
	wanted, known := p.in.Wanted.Get()
	if known && !wanted {
		p.policies.Replace(nil, publish.Unknown)
	}
	if !wanted {
		return loop.ErrWaiting
	}
	p.watch(p.policyPart,
		func(report func(error)) { p.in.Store.WatchPolicies(ctx, &p.policies, report) },
		func() { p.saved.recallPolicies(&p.policies) })
	return nil
}

func (p *Policies) watchInventory(ctx context.Context) error {
	if !p.exist.Last() {
		p.inventory.Pods.Replace(nil, publish.Unknown)
		p.inventory.Namespaces.Replace(nil, publish.Unknown)
		p.inventory.Nodes.Replace(nil, publish.Unknown)
		return loop.ErrWaiting
	}
	p.watch(p.inventoryPart,
		func(report func(error)) { p.in.Store.WatchInventory(ctx, &p.inventory, report) },
		func() { p.saved.recallInventory(p.policies.Extent() == publish.Partial) })
	return nil
}

// watch runs a watch, and recalls what was saved if etcd is down, fails or stays silent.
func (p *Policies) watch(part *health.Part, run func(report func(error)), recall func()) {
	if p.saved == nil {
		run(part.Set)
		return
	}
	var once sync.Once
	// This also waits for a recall that is under way, and forbids a later one.
	defer once.Do(func() {})
	defer time.AfterFunc(listingPatience, func() { once.Do(recall) }).Stop()
	if IsDown(p.in.StoreUp) {
		once.Do(recall)
	}
	run(func(err error) {
		part.Set(err)
		if err != nil {
			once.Do(recall)
		}
	})
}
