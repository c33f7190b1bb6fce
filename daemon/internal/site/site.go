// Package site places the node in the network: it chooses the uplinks, and checks that the network fits the machine.
package site

import (
	"cmp"
	"context"
	"maps"
	"net/netip"
	"slices"
	"time"

	"twill/backend"
	"twill/daemon/internal/links"
	"twill/daemon/internal/predecessors"
	"twill/internal/linux/kernel"
	"twill/internal/linux/uplink"
	"twill/internal/node/state"
	"twill/internal/reconcile/health"
	"twill/internal/reconcile/loop"
	"twill/internal/reconcile/publish"
	"twill/subnet"
)

// A Site is a network config with the uplinks that serve it.
type Site struct {
	Network  subnet.Config
	Underlay backend.Underlay
	Zone     string
}

// A Store knows where it is, and may know something of this node.
type Store interface {
	Place() subnet.Place
	Addrs(context.Context) []netip.Addr
}

// Inputs is what the finder reads.
type Inputs struct {
	Network      *publish.Value[subnet.Config]
	Predecessors *publish.Value[predecessors.Found]
	Events       *links.Events
	Store        Store
	State        *state.Folder
	Uplink       uplink.Settings
	// Zone, if set, replaces the cluster's.
	Zone       string
	Kubernetes bool
}

// A Finder publishes the node's site. When a new config does not fit the machine, the last site stays.
type Finder struct {
	in   Inputs
	loop *loop.Loop
	// away reports an uplink that has gone.
	away *health.Part
	site publish.Var[Site]
	// store is where the store was last found.
	store []netip.Addr
}

// New returns one that has no site until it is run.
func New(env *loop.Env, in Inputs) *Finder {
	f := &Finder{in: in, away: env.Health.Warning("uplink")}
	f.loop = env.New(loop.Options{
		Name:    "site",
		Part:    env.Health.Add(health.Spec{Name: "node", Blocking: true}),
		Inputs:  []publish.Source{in.Network, in.Predecessors},
		Sync:    f.find,
		Every:   10 * time.Second,
		Repairs: true,
	})
	in.Events.Recheck(f.loop, func(e kernel.Event) bool { return e.Subject == kernel.Node })
	return f
}

// Site is unknown while the node is another network's.
func (f *Finder) Site() *publish.Value[Site] { return &f.site.Value }

// Run works until the context ends.
func (f *Finder) Run(ctx context.Context) error { return f.loop.Run(ctx) }

func (f *Finder) find(ctx context.Context) error {
	network, known := f.in.Network.Get()
	found, looked := f.in.Predecessors.Get()
	if !known || !looked || found.Blocked {
		f.site.Withdraw()
		f.away.Reset()
		return loop.ErrWaiting
	}
	last, place := f.site.Last(), f.place()
	underlay, err := f.chooseUplinks(ctx, network, place)
	switch {
	case err == nil:
	case slices.EqualFunc(last.Network.Ranges, network.Ranges, func(a, b subnet.Range) bool { return a.Family() == b.Family() }):
		// While the uplink is away, all stays as it is. No event tells when an address stops being tentative.
		underlay = last.Underlay
		f.loop.RecheckIn(500 * time.Millisecond)
	default:
		return err
	}
	f.away.Set(err)
	if !maps.Equal(underlay, last.Underlay) || !slices.Equal(rangesOf(network), rangesOf(last.Network)) {
		if err := uplink.CheckCollisions(network, f.in.Kubernetes); err != nil {
			return err
		}
	}
	f.site.Set(Site{Network: network, Underlay: underlay, Zone: cmp.Or(f.in.Zone, place.Zone)})
	return nil
}

func rangesOf(network subnet.Config) []netip.Prefix {
	return slices.Concat(network.Networks(), network.ServiceNetworks())
}

// place returns what the cluster says of this node or, while Kubernetes is out of reach, what it last said.
func (f *Finder) place() subnet.Place {
	place, saved := f.in.Store.Place(), f.in.State.Saved()
	place.Uplinks = append(place.Uplinks, saved.Uplinks)
	if place.Known || !f.in.Kubernetes {
		return place
	}
	place.Zone = saved.Zone
	for _, b := range saved.Lease.Blocks {
		if !slices.Contains(saved.Uplinks, b.PublicIP) {
			place.PublicIPs = append(place.PublicIPs, b.PublicIP)
		}
	}
	return place
}

func (f *Finder) chooseUplinks(ctx context.Context, network subnet.Config, place subnet.Place) (backend.Underlay, error) {
	settings := f.in.Uplink
	for _, addr := range place.PublicIPs {
		if addr.Is4() {
			settings.PublicIP = addr
		} else {
			settings.PublicIPv6 = addr
		}
	}
	return settings.Choose(network, place.Uplinks, f.storeAddrs(ctx))
}

// storeAddrs keeps the last answer while the store's name does not resolve, so that this moves nothing.
func (f *Finder) storeAddrs(ctx context.Context) []netip.Addr {
	if addrs := f.in.Store.Addrs(ctx); len(addrs) > 0 {
		f.store = addrs
	}
	return f.store
}
