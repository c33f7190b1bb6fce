package hostports

import (
	"context"
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"twill/daemon/internal/frontends"
	"twill/internal/node/pods"
	"twill/internal/reconcile/loop"
	"twill/internal/reconcile/loop/looptest"
	"twill/internal/reconcile/publish"
	"twill/svc"
)

// hostAddr is reserved for documentation, and port is one that no process of the machine is likely to listen on.
var hostAddr = netip.MustParseAddr("192.0.2.1")

const port = 4

type bench struct {
	*Keeper
	running publish.MapVar[string, pods.Record]
	table   *frontends.Table
}

func pod(name string) pods.Record {
	looptest.Pass(time.Second)
	return pods.Record{
		Attachment: pods.Attachment{ContainerID: name},
		Addrs:      []netip.Addr{netip.MustParseAddr("10.1.0.2")},
		HostPorts:  []pods.HostPort{{HostIP: hostAddr, Protocol: svc.TCP, Port: port, PodPort: 80}},
		Created:    time.Now(),
	}
}

func (b *bench) setPods(records ...pods.Record) {
	all := map[string]pods.Record{}
	for _, r := range records {
		all[r.Veth()] = r
	}
	b.running.Replace(all, publish.Complete)
	looptest.Pass(0)
}

func start(t *testing.T, env *loop.Env, records ...pods.Record) *bench {
	b := &bench{table: frontends.NewTable()}
	b.setPods(records...)
	var self publish.Var[svc.Node]
	self.Set(svc.Node{Addrs: []netip.Addr{hostAddr}})
	b.Keeper = New(env, Inputs{
		Pods:      &b.running.Map,
		Self:      &self.Value,
		Frontends: b.table,
		Refresh:   func(context.Context, string) error { return nil },
		Flush:     func(context.Context) error { return nil },
	})
	return looptest.Start(t, b)
}

func TestKeeper(t *testing.T) {
	looptest.Run(t, "a new pod is refused a port that is taken, and claims nothing", func(t *testing.T, env *loop.Env) {
		first, second := pod("first"), pod("second")
		b := start(t, env, first)
		b.setPods(first, second)
		looptest.Want(t, "refused for the first", strings.Contains(fmt.Sprint(b.Await(t.Context(), second.Veth())), `pod "first"`), true)
		b.setPods(second)
		looptest.Want(t, "frontends", b.table.Summary().Frontends, 0)
	})
	looptest.Run(t, "a pod has the port of one that ends as it starts", func(t *testing.T, env *loop.Env) {
		first, second := pod("first"), pod("second")
		b := start(t, env, first)
		b.setPods(second)
		looptest.Want(t, "Await", b.Await(t.Context(), second.Veth()), nil)
		looptest.Want(t, "frontends", b.table.Summary().Frontends, 1)
	})
	looptest.Run(t, "pods that were there before the daemon are not refused", func(t *testing.T, env *loop.Env) {
		first, second := pod("first"), pod("second")
		b := start(t, env, first, second)
		looptest.Want(t, "Await", b.Await(t.Context(), second.Veth()), nil)
		looptest.Want(t, "clashes", len(b.table.Clashes()), 1)
	})
	looptest.Run(t, "a pod that has just gone still has a title", func(t *testing.T, env *loop.Env) {
		first := pod("first")
		b := start(t, env, first)
		b.setPods()
		looptest.Want(t, "title", b.table.Title(frontends.PodID(first.Veth())), fmt.Sprintf("pod %q", first.Veth()))
	})
}
