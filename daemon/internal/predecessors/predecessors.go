// Package predecessors watches for flanneld and kube-proxy, whose places twill takes only once they have stopped.
package predecessors

import (
	"context"
	"errors"
	"time"

	"twill/internal/node/state"
	"twill/internal/node/statefile"
	"twill/internal/provision/takeover"
	"twill/internal/reconcile/health"
	"twill/internal/reconcile/loop"
	"twill/internal/reconcile/publish"
)

// handoverInterval is how soon the end of a kube-proxy that has the services is noticed.
const handoverInterval = 500 * time.Millisecond

// Inputs is what the watcher reads.
type Inputs struct {
	State      *state.Folder
	Kubernetes bool
	// ServesServices is false where the operator has left the services to kube-proxy for good.
	ServesServices bool
}

// Found is what stands in twill's way on the node.
type Found struct {
	// Blocked says that the node is another network's, so that twill changes nothing.
	Blocked   bool
	KubeProxy bool
}

// A Watcher publishes what it finds.
type Watcher struct {
	in    Inputs
	loop  *loop.Loop
	found publish.Var[Found]
}

// New returns one that has found nothing until it is run.
func New(env *loop.Env, in Inputs) *Watcher {
	w := &Watcher{in: in}
	w.loop = env.New(loop.Options{
		Name:    "predecessors",
		Part:    env.Health.Add(health.Spec{Name: "node", Blocking: true}),
		Sync:    w.look,
		Every:   10 * time.Second,
		Repairs: true,
	})
	return w
}

// Found is the result of the last look.
func (w *Watcher) Found() *publish.Value[Found] { return &w.found.Value }

// Run works until the context ends.
func (w *Watcher) Run(ctx context.Context) error { return w.loop.Run(ctx) }

func (w *Watcher) look(context.Context) (err error) {
	running := takeover.FindRunning()
	if last, looked := w.found.Get(); running.Flanneld {
		err = errors.New("flanneld runs on this node, so twill changes nothing; stop it, and twill takes over")
	} else if !looked || last.Blocked {
		err = w.checkOtherNetworks()
	}
	w.found.Set(Found{Blocked: err != nil, KubeProxy: running.KubeProxy})
	if running.KubeProxy && w.in.ServesServices {
		w.loop.RecheckIn(handoverInterval)
	}
	return err
}

// checkOtherNetworks refuses a node whose pods are on a network that twill cannot take over.
func (w *Watcher) checkOtherNetworks() error {
	if statefile.Exists(w.in.State.Paths.Conflist()) {
		return nil
	}
	// Outside Kubernetes, a runtime may have any number of networks beside twill's.
	replacesFlannel := !w.in.State.Saved().Served() && statefile.Exists(w.in.State.Paths.SubnetFile)
	if !w.in.Kubernetes && !replacesFlannel {
		return nil
	}
	return takeover.ActiveConf(w.in.State.Paths).Obstacle()
}
