// Package podaccess keeps hosts outside the cluster from pod and cluster IPs, where the network config asks for that.
package podaccess

import (
	"context"
	"net/netip"
	"reflect"
	"time"

	"twill/daemon/internal/lease"
	"twill/internal/netfilter/isolation"
	"twill/internal/netfilter/nftable"
	"twill/internal/reconcile/health"
	"twill/internal/reconcile/loop"
	"twill/internal/reconcile/publish"
	"twill/internal/reconcile/repair"
	"twill/subnet"
)

// Inputs is what the keeper reads.
type Inputs struct {
	Node   *publish.Value[lease.Node]
	Leases *publish.Map[netip.Prefix, subnet.Lease]
	Circle *nftable.Circle
}

// A Keeper is the one owner of the table for pod access.
type Keeper struct {
	in      Inputs
	repairs *repair.Keeper
	loop    *loop.Loop
	leases  *publish.Cursor[netip.Prefix, subnet.Lease]
	// nodes holds the addresses that each lease had when it was last seen.
	nodes map[netip.Prefix][]netip.Addr

	network subnet.Config
	// access is nil until the first Sync under the network config, and for good if that lets any host in.
	access    *isolation.Access
	stopWatch func()
	synced    bool
}

// New returns one that changes nothing until it is run.
func New(env *loop.Env, in Inputs) *Keeper {
	k := &Keeper{in: in, repairs: env.Repairs, leases: in.Leases.Follow(), nodes: map[netip.Prefix][]netip.Addr{}}
	k.loop = env.New(loop.Options{
		Name:   "pod-access",
		Part:   env.Health.Add(health.Spec{Name: "pod-access", Task: "applying the setting of pod access", Blocking: true}),
		Inputs: []publish.Source{in.Node, in.Leases},
		Update: k.update,
		Sync:   k.sync,
	})
	return k
}

// Run works until the context ends, and leaves the table in the kernel.
func (k *Keeper) Run(ctx context.Context) error {
	defer k.close()
	return k.loop.Run(ctx)
}

func (k *Keeper) update(context.Context) (loop.Outcome, error) {
	gone, come := k.followLeases()
	node, placed := k.in.Node.Get()
	if !placed || k.leases.Extent() == publish.Unknown && node.Network.PodAccess == subnet.ClusterAccess {
		k.close()
		k.network = subnet.Config{}
		return loop.Unchanged, loop.ErrWaiting
	}
	if !reflect.DeepEqual(node.Network, k.network) {
		k.close()
		k.network = node.Network
		return loop.NeedsSync, nil
	}
	if k.access == nil {
		return loop.Unchanged, nil
	}
	news := k.access.TakeNews(func(table string) bool { return k.repairs.Allows(repair.Rules, table) })
	if len(news.Pending) > 0 {
		k.loop.WakeIn(time.Second / 4)
	}
	if k.synced = k.synced && len(news.Tampered) == 0 && !news.Lost; !k.synced {
		return loop.NeedsRepair, nil
	}
	if len(gone)+len(come) == 0 {
		return loop.Unchanged, nil
	}
	err := k.access.Update(gone, come)
	k.synced = err == nil
	return loop.Applied, err
}

func (k *Keeper) followLeases() (gone, come []netip.Addr) {
	change := k.leases.Next()
	for _, key := range change.Deleted {
		gone = append(gone, k.nodes[key]...)
		delete(k.nodes, key)
	}
	for key, l := range change.Put {
		gone, k.nodes[key] = append(gone, k.nodes[key]...), nil
		for _, block := range l.Blocks {
			k.nodes[key] = append(k.nodes[key], block.PublicIP)
		}
		come = append(come, k.nodes[key]...)
	}
	return gone, come
}

func (k *Keeper) sync(context.Context) error {
	switch {
	case k.network.Ranges == nil:
		return loop.ErrWaiting
	case k.network.PodAccess != subnet.ClusterAccess:
		return isolation.RemoveAccess()
	case k.access == nil:
		if err := k.open(); err != nil {
			return err
		}
	}
	var all []netip.Addr
	for _, addrs := range k.nodes {
		all = append(all, addrs...)
	}
	err := k.access.Sync(all)
	k.synced = err == nil
	return err
}

func (k *Keeper) open() error {
	access, err := isolation.NewAccess(k.network)
	if err != nil {
		return err
	}
	watch, err := access.Watch(k.in.Circle)
	if err != nil {
		access.Close()
		return err
	}
	k.access, k.stopWatch = access, watch.Start(k.loop.Wake)
	return nil
}

func (k *Keeper) close() {
	if k.access != nil {
		k.stopWatch()
		k.access.Close()
	}
	k.access = nil
}
