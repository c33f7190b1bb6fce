// Package endpoints keeps the endpoints of the services that have a selector or a health check.
//
// Each node picks and checks its own pods, and publishes them. What no connected node vouches for,
// a fixed address or a pod of a node that is out of touch, every node checks for itself. So an
// endpoint leaves only on evidence, and never because the store is away.
package endpoints

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"

	"twill/internal/node/layout"
	"twill/internal/node/pods"
	"twill/internal/reconcile/unwind"
	"twill/internal/reconcile/wake"
	"twill/subnet"
	"twill/svc"
	"twill/svc/etcd"
)

// Config is what a keeper is made from.
type Config struct {
	ID         subnet.NodeID
	Node, Zone string
	Paths      layout.Paths
	Log        *slog.Logger
	// Push is given every update, with the endpoints filled in. It must not block.
	Push func(svc.Update)
	// Publish stores the node's own selections.
	Publish func(context.Context, []etcd.Selection) error
	// Report hears why they are not stored, and nil once they are.
	Report func(error)
}

// A Keeper stands between the store and the router. It is safe for concurrent use.
type Keeper struct {
	config      Config
	podsChanged wake.Signal
	unpublished wake.Signal
	probes      *probes

	mu sync.Mutex
	// services holds those that have a selector or a check.
	services map[svc.ID]*service
	// published is what the store has, by service and node.
	published map[svc.ID]map[subnet.NodeID][]svc.Endpoint
	// live is nil until the store has said who is connected.
	live map[subnet.NodeID]bool
	pods []pods.Record
	// loaded says that the store has listed everything once.
	loaded bool
}

type service struct {
	svc.Service
	// own is the node's selection, and current all that the router was last given.
	own, current []svc.Endpoint
}

// New returns a keeper without services.
func New(c Config) *Keeper {
	k := &Keeper{
		config: c, podsChanged: wake.New(), unpublished: wake.New(),
		services: map[svc.ID]*service{}, published: map[svc.ID]map[subnet.NodeID][]svc.Endpoint{},
	}
	k.probes = newProbes(c.Log, func(id svc.ID) { k.refresh(func(other svc.ID) bool { return other == id }) })
	return k
}

// Run follows the node's pods and publishes them, until the context ends.
func (k *Keeper) Run(ctx context.Context) {
	var wg sync.WaitGroup
	defer k.probes.close()
	defer unwind.Wait(&wg)
	wg.Go(func() { k.publish(ctx) })
	for {
		select {
		case <-ctx.Done():
			return
		case <-k.podsChanged:
		}
		k.mu.Lock()
		k.pods = nil
		k.mu.Unlock()
		k.refresh(func(id svc.ID) bool { return len(k.services[id].Selector) > 0 })
	}
}

// PodsChanged says that a pod may have come, gone or been given other labels.
func (k *Keeper) PodsChanged() { k.podsChanged.Raise() }

// Take is given the store's news.
func (k *Keeper) Take(u svc.Update, selections []etcd.Selection) {
	k.mu.Lock()
	defer k.mu.Unlock()
	touched, gone := map[svc.ID]bool{}, u.Deleted
	if u.Full {
		k.loaded = true
		clear(k.published)
		for id := range k.services {
			touched[id] = true
			if u.Invalid[id] == nil {
				gone = append(gone, id)
			}
		}
	}
	for _, s := range selections {
		k.record(s)
		touched[s.Service] = true
	}
	dropped := slices.Clone(gone)
	for _, id := range gone {
		delete(k.services, id)
	}
	for i := range u.Put {
		if s := &u.Put[i]; s.Varies() {
			delete(touched, s.ID())
			k.services[s.ID()] = &service{Service: *s}
			*s, _ = k.resolve(s.ID())
		} else if len(k.services) > 0 && k.services[s.ID()] != nil {
			delete(k.services, s.ID())
			dropped = append(dropped, s.ID())
		}
	}
	for _, id := range dropped {
		if k.services[id] == nil {
			k.probes.set(id, nil)
		}
	}
	u.Put = append(u.Put, k.changed(func(id svc.ID) bool { return touched[id] })...)
	if k.unpublished.Raise(); u.Full || len(u.Put)+len(u.Deleted)+len(u.Invalid) > 0 {
		k.config.Push(u)
	}
}

func (k *Keeper) record(s etcd.Selection) {
	if k.published[s.Service] == nil {
		k.published[s.Service] = map[subnet.NodeID][]svc.Endpoint{}
	}
	byNode := k.published[s.Service]
	if byNode[s.Node] = s.Endpoints; len(s.Endpoints) == 0 {
		if delete(byNode, s.Node); len(byNode) == 0 {
			delete(k.published, s.Service)
		}
	}
}

// Recall starts from the services as the router last had them, for a node that boots while the
// store is down. Its own pods are picked afresh, and it checks all others itself.
func (k *Keeper) Recall(load func() []svc.Service) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.loaded || k.live != nil {
		return
	}
	k.live = map[subnet.NodeID]bool{}
	for _, s := range load() {
		if !s.Varies() {
			continue
		}
		kept, others := &service{Service: s, current: s.Endpoints}, etcd.Selection{Service: s.ID()}
		kept.Endpoints = nil
		for _, e := range s.Endpoints {
			if e.Failure != "" {
				e.State, e.Failure = svc.Ready, ""
			}
			if e.Pod == "" {
				kept.Endpoints = append(kept.Endpoints, e)
			} else if e.Node != k.config.Node {
				others.Endpoints = append(others.Endpoints, e)
			}
		}
		k.services[s.ID()] = kept
		k.record(others)
	}
	k.pushChanged(func(svc.ID) bool { return true })
}

// SetLive is told whose daemons are connected.
func (k *Keeper) SetLive(live map[subnet.NodeID]bool, full bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if full {
		k.live = map[subnet.NodeID]bool{}
	}
	maps.Copy(k.live, live)
	maps.DeleteFunc(k.live, func(_ subnet.NodeID, connected bool) bool { return !connected })
	k.pushChanged(func(id svc.ID) bool {
		for node := range k.published[id] {
			if _, mentioned := live[node]; mentioned {
				return true
			}
		}
		return full
	})
}

// Current returns the endpoints that this node has for each service with a selector or a check.
func (k *Keeper) Current() map[svc.ID][]svc.Endpoint {
	k.mu.Lock()
	defer k.mu.Unlock()
	all := map[svc.ID][]svc.Endpoint{}
	for id, s := range k.services {
		all[id] = s.current
	}
	return all
}

func (k *Keeper) refresh(affected func(svc.ID) bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.pushChanged(affected)
}

func (k *Keeper) pushChanged(affected func(svc.ID) bool) {
	if put := k.changed(affected); len(put) > 0 {
		k.config.Push(svc.Update{Put: put})
		k.unpublished.Raise()
	}
}

// changed resolves some services, and returns those whose endpoints are now different.
func (k *Keeper) changed(affected func(svc.ID) bool) (put []svc.Service) {
	for id := range k.services {
		if !affected(id) {
			continue
		}
		if s, differs := k.resolve(id); differs {
			put = append(put, s)
		}
	}
	return put
}
