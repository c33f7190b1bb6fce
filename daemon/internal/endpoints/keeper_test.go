package endpoints

import (
	"context"
	"fmt"
	"net/netip"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"twill/daemon/internal/source"
	"twill/internal/node/pods"
	"twill/internal/reconcile/loop"
	"twill/internal/reconcile/loop/looptest"
	"twill/internal/reconcile/publish"
	"twill/subnet"
	"twill/svc"
	"twill/svc/etcd"
)

var podAddr = netip.MustParseAddr("10.1.0.2")

// A bench is the node "here", with a store that has the service "web".
type bench struct {
	*Keeper
	stored     publish.MapVar[svc.ID, *svc.Service]
	selections publish.MapVar[source.SelectionKey, []svc.Endpoint]
	connected  publish.MapVar[subnet.NodeID, struct{}]
	running    publish.MapVar[string, pods.Record]
	// down fails every check.
	down atomic.Bool
}

func start(t *testing.T, env *loop.Env, web svc.Service) *bench {
	b := new(bench)
	web.Name, web.Ports = "web", []svc.Port{{Protocol: svc.TCP, Port: 80}}
	b.stored.Replace(map[svc.ID]*svc.Service{"web": &web}, publish.Complete)
	b.selections.Replace(nil, publish.Complete)
	b.Keeper = New(env, Inputs{
		Services:   &b.stored.Map,
		Selections: &b.selections.Map,
		Live:       &b.connected.Map,
		Pods:       &b.running.Map,
		Self:       new(publish.Value[svc.Node]),
		ID:         "here",
		Publish: func(_ context.Context, all []etcd.Selection) error {
			for _, s := range all {
				b.store(s.Node, s.Endpoints...)
			}
			return nil
		},
	})
	b.probes.try = func(_ context.Context, q question) error {
		time.Sleep(time.Duration(q.at.Addr().As4()[3]) * time.Millisecond)
		if b.down.Load() {
			return syscall.EHOSTUNREACH
		}
		return nil
	}
	return looptest.Start(t, b)
}

func (b *bench) store(node subnet.NodeID, endpoints ...svc.Endpoint) {
	key := source.SelectionKey{Service: "web", Node: node}
	b.selections.Replace(map[source.SelectionKey][]svc.Endpoint{key: endpoints}, publish.Complete)
}

func (b *bench) setPods(extent publish.Extent, names ...string) {
	all := map[string]pods.Record{}
	for _, name := range names {
		all[name] = pods.Record{Name: name, Addrs: []netip.Addr{podAddr}}
	}
	b.running.Replace(all, extent)
}

// readyAfter counts the endpoints that serve after some time.
func (b *bench) readyAfter(d time.Duration) (ready int) {
	looptest.Pass(d)
	web, _ := b.Services().Get("web")
	for _, e := range web.Endpoints {
		if e.State == svc.Ready {
			ready++
		}
	}
	return ready
}

func (b *bench) published() int {
	endpoints, _ := b.selections.Get(source.SelectionKey{Service: "web", Node: "here"})
	return len(endpoints)
}

func TestKeeper(t *testing.T) {
	selector, selected := svc.Selector{"name": "web-*"}, svc.Endpoint{Addr: podAddr, Pod: "web-1"}
	looptest.Run(t, "a selector's pods are published, again if the store loses them", func(t *testing.T, env *loop.Env) {
		b := start(t, env, svc.Service{Selector: selector})
		b.setPods(publish.Complete, "web-1", "db")
		looptest.Want(t, "ready", b.readyAfter(0), 1)
		b.selections.Replace(nil, publish.Complete)
		looptest.Pass(0)
		looptest.Want(t, "published", b.published(), 1)
		b.setPods(publish.Complete, "db")
		looptest.Want(t, "ready without the pod", b.readyAfter(0), 0)
		looptest.Want(t, "published without the pod", b.published(), 0)
	})
	looptest.Run(t, "a new pod waits for its check, and two failures take it out", func(t *testing.T, env *loop.Env) {
		b := start(t, env, svc.Service{Selector: selector, Check: new(svc.Check)})
		b.setPods(publish.Complete, "web-1")
		looptest.Want(t, "before the check", b.readyAfter(0), 0)
		looptest.Want(t, "after it", b.readyAfter(time.Second), 1)
		b.down.Store(true)
		looptest.Want(t, "after one failure", b.readyAfter(2*time.Second), 1)
		looptest.Want(t, "after two", b.readyAfter(2*time.Second), 0)
	})
	looptest.Run(t, "the pod of a node that is out of touch leaves only on evidence", func(t *testing.T, env *loop.Env) {
		b := start(t, env, svc.Service{Selector: selector})
		b.setPods(publish.Complete)
		b.store("there", selected)
		b.connected.Replace(nil, publish.Complete)
		looptest.Want(t, "while it answers", b.readyAfter(time.Minute), 1)
		b.down.Store(true)
		looptest.Want(t, "once it does not", b.readyAfter(time.Minute), 0)
		b.connected.Replace(map[subnet.NodeID]struct{}{"there": {}}, publish.Complete)
		looptest.Want(t, "once its node vouches for it", b.readyAfter(0), 1)
	})
	looptest.Run(t, "a check that passes does not end a drain, and a resumed pod needs no new one", func(t *testing.T, env *loop.Env) {
		b := start(t, env, svc.Service{Selector: selector, Check: new(svc.Check)})
		drained := pods.Record{Name: "web-1", Addrs: []netip.Addr{podAddr}, State: svc.Draining}
		b.running.Replace(map[string]pods.Record{"web-1": drained}, publish.Complete)
		looptest.Want(t, "drained", b.readyAfter(time.Minute), 0)
		b.setPods(publish.Complete, "web-1")
		looptest.Want(t, "resumed", b.readyAfter(0), 1)
	})
	looptest.Run(t, "a drained pod stays so when its node is out of touch", func(t *testing.T, env *loop.Env) {
		b := start(t, env, svc.Service{Selector: selector})
		b.setPods(publish.Complete)
		b.store("there", svc.Endpoint{Addr: podAddr, Pod: "web-1", State: svc.Draining})
		b.connected.Replace(nil, publish.Complete)
		looptest.Want(t, "while it answers", b.readyAfter(time.Minute), 0)
	})
	looptest.Run(t, "the weight 0 holds for a pod that is selected too", func(t *testing.T, env *loop.Env) {
		b := start(t, env, svc.Service{Selector: selector, Endpoints: []svc.Endpoint{{Addr: podAddr, State: svc.Draining}}})
		b.setPods(publish.Complete, "web-1")
		looptest.Want(t, "ready", b.readyAfter(0), 0)
	})
	looptest.Run(t, "a published pod stays while some records cannot be read", func(t *testing.T, env *loop.Env) {
		b := start(t, env, svc.Service{Selector: selector})
		b.store("here", selected)
		b.setPods(publish.Partial)
		looptest.Want(t, "while partial", b.readyAfter(time.Minute), 1)
		b.setPods(publish.Complete)
		looptest.Want(t, "once complete", b.readyAfter(0), 0)
	})
	looptest.Run(t, "2,000 checks that fail together make a few changes", func(t *testing.T, env *loop.Env) {
		web := svc.Service{Check: new(svc.Check)}
		for addr := podAddr; len(web.Endpoints) < 2000; addr = addr.Next() {
			web.Endpoints = append(web.Endpoints, svc.Endpoint{Addr: addr})
		}
		b := start(t, env, web)
		b.setPods(publish.Complete)
		looptest.Want(t, "at first", b.readyAfter(time.Second), 2000)
		var changes atomic.Int32
		b.Services().Notify(func() { changes.Add(1) })
		b.down.Store(true)
		looptest.Want(t, "at last", b.readyAfter(4*time.Second), 0)
		looptest.Want(t, fmt.Sprint(changes.Load(), " changes are few"), changes.Load() <= 3, true)
	})
}
