// Package endpoints fills in the endpoints of the services that have a selector or a health check.
//
// Each node picks and checks its own pods, and publishes them. What no connected node vouches for,
// a fixed address or a pod of a node that is out of touch, every node checks for itself. So an
// endpoint leaves only on evidence, and never because the store is away.
package endpoints

import (
	"context"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"twill/daemon/internal/source"
	"twill/internal/node/pods"
	"twill/internal/reconcile/loop"
	"twill/internal/reconcile/publish"
	"twill/subnet"
	"twill/svc"
	"twill/svc/etcd"
)

// restPerEndpoint spaces the changes that verdicts make to one service. Each costs time in proportion to the
// service, so when thousands of checks fail together, they make a few changes and not thousands.
const restPerEndpoint = 200 * time.Microsecond

// Inputs is what the keeper reads.
type Inputs struct {
	Services   *publish.Map[svc.ID, *svc.Service]
	Selections *publish.Map[source.SelectionKey, []svc.Endpoint]
	Live       *publish.Map[subnet.NodeID, struct{}]
	Pods       *publish.Map[string, pods.Record]
	Self       *publish.Value[svc.Node]
	ID         subnet.NodeID
	// Publish stores the node's own selections.
	Publish func(context.Context, []etcd.Selection) error
	// Bars, if set, reports whether network policy drops this node's TCP connections to another's pod, and gives an
	// address of that node.
	Bars func(pod netip.AddrPort) (node netip.Addr, barred bool)
}

// A Keeper publishes all services, each with all its endpoints.
type Keeper struct {
	in        Inputs
	loop      *loop.Loop
	probes    *probes
	publisher *publisher
	resolved  publish.MapVar[svc.ID, *svc.Service]
	own       publish.MapVar[svc.ID, []svc.Endpoint]

	// mu guards judged, the services in which a verdict has changed.
	mu     sync.Mutex
	judged map[svc.ID]struct{}

	// All below belongs to the loop.
	stored     *publish.Cursor[svc.ID, *svc.Service]
	selections *publish.Cursor[source.SelectionKey, []svc.Endpoint]
	live       *publish.Cursor[subnet.NodeID, struct{}]
	podChanges *publish.Cursor[string, pods.Record]
	// services holds those that have a selector or a check.
	services map[svc.ID]*service
	// selected is what the nodes have published, by service and node.
	selected map[svc.ID]map[subnet.NodeID][]svc.Endpoint
	pods     map[string]pods.Record
	// seen holds the addresses of all pods that were known while some were not.
	seen map[netip.Addr]struct{}
	view view
}

// A view is the inputs that bear on every service alike.
type view struct {
	node, zone           string
	liveKnown, podsKnown bool
}

type service struct {
	*svc.Service
	// picked is the node's pods that the selector picks, before any check.
	picked []svc.Endpoint
	// restsUntil is when the next verdict may change the service.
	restsUntil time.Time
}

// New returns one that has no services until it is run.
func New(env *loop.Env, in Inputs) *Keeper {
	k := &Keeper{
		in:         in,
		judged:     map[svc.ID]struct{}{},
		stored:     in.Services.Follow(),
		selections: in.Selections.Follow(),
		live:       in.Live.Follow(),
		podChanges: in.Pods.Follow(),
		services:   map[svc.ID]*service{},
		selected:   map[svc.ID]map[subnet.NodeID][]svc.Endpoint{},
		pods:       map[string]pods.Record{},
		seen:       map[netip.Addr]struct{}{},
	}
	k.loop = env.New(loop.Options{
		Name:   "endpoints",
		Inputs: []publish.Source{in.Services, in.Selections, in.Live, in.Pods, in.Self},
		Sync:   k.follow,
	})
	k.probes = newProbes(env.Log, in.Bars, func(id svc.ID) {
		k.mu.Lock()
		k.judged[id] = struct{}{}
		k.mu.Unlock()
		k.loop.Wake()
	})
	k.publisher = newPublisher(env, in, &k.own.Map)
	return k
}

// Services has the extent of the stored ones.
func (k *Keeper) Services() *publish.Map[svc.ID, *svc.Service] { return &k.resolved.Map }

// Run works until the context ends.
func (k *Keeper) Run(ctx context.Context) error {
	defer k.probes.close()
	return loop.RunAll(ctx, k.loop.Run, k.publisher.loop.Run)
}

// A pass is the services that one round of news touches.
type pass struct {
	// repick holds those whose own pods must be picked again, and resolve those that only need their endpoints joined.
	repick, resolve map[svc.ID]struct{}
}

func (k *Keeper) follow(context.Context) error {
	if k.in.Pods.Extent() == publish.Unknown {
		return loop.ErrWaiting
	}
	p := pass{repick: map[svc.ID]struct{}{}, resolve: map[svc.ID]struct{}{}}
	// The services come first, since the selections are never older than they are.
	change := k.stored.Next()
	own := publish.Change[svc.ID, []svc.Endpoint]{Put: map[svc.ID][]svc.Endpoint{}, Extent: change.Extent}
	own.Deleted = k.takeServices(change, p)
	k.takeSelections(p)
	k.takeLive(p)
	k.takePods(p)
	k.takeVerdicts(p)

	if change.Put == nil {
		change.Put = map[svc.ID]*svc.Service{}
	}
	maps.Copy(p.resolve, p.repick)
	for id := range p.resolve {
		s := k.services[id]
		if s == nil {
			continue
		}
		if _, repick := p.repick[id]; repick {
			s.picked = k.pick(s)
		}
		change.Put[id], own.Put[id] = k.resolve(s)
		s.restsUntil = time.Now().Add(time.Duration(len(change.Put[id].Endpoints)) * restPerEndpoint)
	}
	k.resolved.Apply(change)
	k.own.Apply(own)
	return nil
}

// takeServices returns those that no longer have a selector or a check.
func (k *Keeper) takeServices(change publish.Change[svc.ID, *svc.Service], p pass) (dropped []svc.ID) {
	drop := func(id svc.ID) {
		if k.services[id] != nil {
			delete(k.services, id)
			k.probes.set(id, nil)
			dropped = append(dropped, id)
		}
	}
	for _, id := range change.Deleted {
		drop(id)
	}
	for id, stored := range change.Put {
		if stored.Varies() {
			k.services[id], p.repick[id] = &service{Service: stored}, struct{}{}
		} else {
			drop(id)
		}
	}
	return dropped
}

func (k *Keeper) takeSelections(p pass) {
	change := k.selections.Next()
	for _, key := range change.Deleted {
		delete(k.selected[key.Service], key.Node)
		if len(k.selected[key.Service]) == 0 {
			delete(k.selected, key.Service)
		}
		p.resolve[key.Service] = struct{}{}
	}
	for key, endpoints := range change.Put {
		if k.selected[key.Service] == nil {
			k.selected[key.Service] = map[subnet.NodeID][]svc.Endpoint{}
		}
		k.selected[key.Service][key.Node] = endpoints
		// The node's own selections only come back to it.
		if key.Node != k.in.ID {
			p.resolve[key.Service] = struct{}{}
		}
	}
}

func (k *Keeper) takeLive(p pass) {
	change := k.live.Next()
	known := change.Extent != publish.Unknown
	if change.Empty() && known == k.view.liveKnown {
		return
	}
	nodes := slices.AppendSeq(change.Deleted, maps.Keys(change.Put))
	for id, byNode := range k.selected {
		if known != k.view.liveKnown || slices.ContainsFunc(nodes, func(n subnet.NodeID) bool { return byNode[n] != nil }) {
			p.resolve[id] = struct{}{}
		}
	}
	k.view.liveKnown = known
}

func (k *Keeper) takePods(p pass) {
	change, before := k.podChanges.Next(), k.view
	self := k.in.Self.Last()
	k.view.node, k.view.zone, k.view.podsKnown = self.Name, self.Zone, change.Extent == publish.Complete
	if change.Empty() && k.view == before {
		return
	}
	// A service is touched by a pod that it picked, or that it picks now.
	var versions []pods.Record
	for _, veth := range slices.AppendSeq(change.Deleted, maps.Keys(change.Put)) {
		versions = append(versions, k.pods[veth], change.Put[veth])
		delete(k.pods, veth)
	}
	maps.Copy(k.pods, change.Put)
	k.noteSeen()
	for id, s := range k.services {
		if k.view != before || slices.ContainsFunc(versions, s.picks) {
			p.repick[id] = struct{}{}
		}
	}
}

func (k *Keeper) takeVerdicts(p pass) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for id := range k.judged {
		if s := k.services[id]; s != nil && time.Until(s.restsUntil) > 0 {
			k.loop.WakeIn(time.Until(s.restsUntil))
			continue
		}
		delete(k.judged, id)
		p.resolve[id] = struct{}{}
	}
}

func (k *Keeper) noteSeen() {
	if k.view.podsKnown {
		clear(k.seen)
		return
	}
	for _, pod := range k.pods {
		for _, addr := range pod.Addrs {
			k.seen[addr] = struct{}{}
		}
	}
}
