package source

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"

	"twill/internal/policy/etcd"
	"twill/internal/reconcile/health"
	"twill/internal/reconcile/loop"
	"twill/internal/reconcile/publish"
)

// A podPublisher keeps the node's pods in etcd while a policy exists or a census asks for them, and otherwise keeps
// them out of it.
type podPublisher struct {
	in    PolicyInputs
	etcd  *etcdPolicy
	asked *publish.Value[bool]
	// labels reports the pods that policy cannot see as they are meant.
	labels  *health.Part
	watcher *loop.Task
	writer  *loop.Loop
}

func newPodPublisher(env *loop.Env, e *etcdPolicy, in PolicyInputs) *podPublisher {
	p := &podPublisher{in: in, etcd: e, labels: env.Health.Warning("policies")}
	p.asked = publish.Select(&e.demand.Value, func(d demand) bool { return d.pods })
	p.watcher = loop.NewTask(nil, p.watch, in.Wanted, p.asked)
	p.writer = env.New(loop.Options{
		Name:   "published-pods",
		Part:   env.Health.Warning("policies"),
		Inputs: []publish.Source{in.Wanted, &e.demand.Value},
		Sync:   p.sync,
	})
	in.Pods.Notify(func() {
		if in.Wanted.Last() && p.asked.Last() {
			p.writer.Wake()
		}
	})
	return p
}

func (p *podPublisher) Run(ctx context.Context) error {
	return loop.RunAll(ctx, p.watcher.Run, p.writer.Run)
}

func (p *podPublisher) watch(ctx context.Context) error {
	if p.in.Wanted.Last() && p.asked.Last() {
		p.etcd.store.WatchPublished(ctx, p.in.State.ID, p.writer.Wake)
	}
	return loop.ErrWaiting
}

func (p *podPublisher) sync(ctx context.Context) error {
	wanted, wantKnown := p.in.Wanted.Get()
	demand, demandKnown := p.etcd.demand.Get()
	if wantKnown && !wanted || demandKnown && !demand.pods {
		p.labels.Set(nil)
		return p.etcd.store.Withdraw(ctx, p.in.State.ID)
	}
	if !wanted || !demand.pods || p.in.Pods.Extent() == publish.Unknown {
		return loop.ErrWaiting
	}
	records, pods := p.in.Pods.All(), map[string]etcd.Pod{}
	var badLabel error
	for _, veth := range slices.Sorted(maps.Keys(records)) {
		pods[veth] = etcd.PodOf(records[veth])
		_, err := pods[veth].Model()
		badLabel = cmp.Or(badLabel, err)
	}
	err := p.etcd.store.Publish(ctx, p.in.State.ID, pods, demand.census)
	if errors.Is(err, etcd.ErrTooLarge) {
		badLabel, err = err, nil
	}
	p.labels.Set(badLabel)
	return err
}
