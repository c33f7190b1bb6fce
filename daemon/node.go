package daemon

import (
	"context"
	"time"

	"twill/daemon/internal/intent"
	"twill/internal/control/cluster"
	"twill/internal/control/store"
	"twill/internal/diagnose"
	"twill/internal/node/layout"
	"twill/internal/node/state"
	"twill/internal/provision/reset"
	"twill/subnet"
)

// Describe returns what a node's kernel should hold: as its daemon says or, without one, as the last
// one left it.
func Describe(ctx context.Context, p layout.Paths, q diagnose.Query) (*diagnose.Node, error) {
	return intent.Ask(ctx, p, q)
}

// SavedNetwork returns the text of the network config that the node last had, or nil.
func SavedNetwork(p layout.Paths) []byte { return state.Peek(p).Network }

// SavedStore returns how the node last reached etcd, and whether that is enough to reach it now: a
// password is never saved.
func SavedStore(p layout.Paths) (store.Settings, bool) {
	if credential, err := cluster.LoadCredential(p.StateDir); err == nil {
		return credential.Store(), true
	}
	saved := state.Peek(p)
	return saved.Store, saved.Served() && !saved.Kubernetes && saved.Store.Username == ""
}

// ResetOptions says what Reset works on.
type ResetOptions struct {
	Paths layout.Paths
	// Store overrides the settings that the daemon last used. Those do not keep the password.
	Store store.Settings
	// Force goes on although pods are running, the subnet cannot be given back, or the cluster ends.
	Force bool
	// StopDaemon, if set, ends that process. The reset may still be refused afterwards.
	StopDaemon func() error
	// Retire, if set, ends the daemon and the server for good, once nothing stands in the way.
	Retire func() error
}

// Reset takes the node out of its cluster and removes all that twill made on it. It returns the
// subnets that stay reserved since the store could not be reached.
func Reset(ctx context.Context, o ResetOptions) (kept subnet.Lease, err error) {
	return reset.Reset(ctx, reset.Options(o))
}

// BackOptions says how HandBack works.
type BackOptions struct {
	Paths layout.Paths
	// Wait is how long to wait for the daemon to stop and then, with twill's rules still at work,
	// for flannel and kube-proxy to install theirs. Without it nothing is waited for.
	Wait time.Duration
	// Force goes on although the pods' host ports cannot be handed over.
	Force bool
	// Waiting hears what is being waited for.
	Waiting func(string)
}

// HandBack leaves a node as flannel and kube-proxy need it. The bridge, the VXLAN device with its
// peers, the lease and the pods' addresses stay, and so does the plugin, which running pods may
// still be deleted through.
func HandBack(ctx context.Context, o BackOptions) error {
	return reset.HandBack(ctx, reset.BackOptions(o))
}
