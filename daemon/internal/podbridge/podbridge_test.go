package podbridge

import (
	"fmt"
	"testing"
	"time"

	"twill/daemon/internal/lease"
	"twill/daemon/internal/links"
	"twill/internal/node/pods"
	"twill/internal/reconcile/loop"
	"twill/internal/reconcile/loop/looptest"
	"twill/internal/reconcile/publish"
	"twill/internal/reconcile/repair"
)

func TestPorts(t *testing.T) {
	looptest.Run(t, "a pod that is read after the bridge is there has its port checked", func(t *testing.T, env *loop.Env) {
		var running publish.MapVar[string, pods.Record]
		var attached publish.Var[string]
		k := New(env, Inputs{Node: new(publish.Value[lease.Node]), Pods: &running.Map, Events: links.New(env)})
		k.attach = func(veths []string, _ repair.Witness) error {
			attached.Set(fmt.Sprint(veths))
			return nil
		}
		k.node.Set(lease.Node{})
		looptest.Start(t, k.ports)
		running.Replace(map[string]pods.Record{"veth1": {}}, publish.Complete)
		looptest.Pass(time.Second)
		looptest.Want(t, "attached", attached.Last(), "[veth1]")
	})
}
