package endpoints

import (
	"context"
	"maps"
	"reflect"
	"slices"

	"twill/daemon/internal/source"
	"twill/internal/reconcile/loop"
	"twill/internal/reconcile/publish"
	"twill/svc"
	"twill/svc/etcd"
)

// A publisher keeps the store's copy of the node's selections equal to the node's.
type publisher struct {
	in     Inputs
	loop   *loop.Loop
	own    *publish.Cursor[svc.ID, []svc.Endpoint]
	stored *publish.Cursor[source.SelectionKey, []svc.Endpoint]
	// suspects holds the services in which the two may differ.
	suspects map[svc.ID]struct{}
}

func newPublisher(env *loop.Env, in Inputs, own *publish.Map[svc.ID, []svc.Endpoint]) *publisher {
	p := &publisher{in: in, own: own.Follow(), stored: in.Selections.Follow(), suspects: map[svc.ID]struct{}{}}
	p.loop = env.New(loop.Options{
		Name:   "selections",
		Part:   env.Health.Warning("endpoints"),
		Inputs: []publish.Source{own, in.Selections},
		Sync:   p.publish,
	})
	return p
}

func (p *publisher) publish(ctx context.Context) error {
	own, stored := p.own.Next(), p.stored.Next()
	for _, id := range slices.AppendSeq(own.Deleted, maps.Keys(own.Put)) {
		p.suspects[id] = struct{}{}
	}
	for _, key := range slices.AppendSeq(stored.Deleted, maps.Keys(stored.Put)) {
		if key.Node == p.in.ID {
			p.suspects[key.Service] = struct{}{}
		}
	}
	if own.Extent != publish.Complete || stored.Extent != publish.Complete {
		return loop.ErrWaiting
	}
	var differing []etcd.Selection
	for id := range p.suspects {
		want, _ := p.own.Get(id)
		have, _ := p.stored.Get(source.SelectionKey{Service: id, Node: p.in.ID})
		if !reflect.DeepEqual(want, have) {
			differing = append(differing, etcd.Selection{Node: p.in.ID, Service: id, Endpoints: want})
		}
	}
	if err := p.in.Publish(ctx, differing); err != nil {
		return err
	}
	p.suspects = map[svc.ID]struct{}{}
	return nil
}
