package daemon

import (
	"context"
	"net/netip"
	"net/url"
	"slices"
	"sync"

	"twill/internal/control/kubeapi"
	"twill/internal/reconcile/unwind"
	"twill/subnet"
	nodes "twill/subnet/kube"
	"twill/svc"
	services "twill/svc/kube"
)

// Kubernetes is how a node runs whose cluster's state is in Kubernetes.
type Kubernetes struct {
	// Enabled takes the place of etcd.
	Enabled bool
	API     kubeapi.Settings
	// AnnotationPrefix starts the keys of a Node's annotations.
	AnnotationPrefix string
	// NetworkFile, if it exists, holds the network config, or a part of one.
	NetworkFile  string
	SetCondition bool
	// Scheduler is that of a Service that names none.
	Scheduler svc.Scheduler
	// LimitExternal serves only the external IPs in ExternalRanges, which may be none.
	LimitExternal  bool
	ExternalRanges []netip.Prefix
}

type kubeSource struct {
	config   *Config
	api      *kubeapi.Client
	registry *nodes.Registry
}

func newKubeSource(c *Config) (*kubeSource, error) {
	k := c.Kubernetes
	api, err := kubeapi.Open(k.API)
	if err != nil {
		return nil, err
	}
	return &kubeSource{c, api, nodes.New(api, nodes.Config{Node: c.NodeName, Prefix: k.AnnotationPrefix, NetworkFile: k.NetworkFile, SetCondition: k.SetCondition})}, nil
}

func (k *kubeSource) run(ctx context.Context) {
	var wg sync.WaitGroup
	defer unwind.Wait(&wg)
	k.config.Log.Info("using Kubernetes", "server", k.api.Server)
	wg.Go(func() { k.api.SendEvents(ctx) })
	k.registry.Run(ctx)
}

// watchNetwork reports nothing before it has both the config and the service ranges.
func (k *kubeSource) watchNetwork(ctx context.Context, apply func(networkNews), report func(error)) {
	var (
		wg        sync.WaitGroup
		mu        sync.Mutex
		news      networkNews
		hasRanges bool
	)
	defer unwind.Wait(&wg)
	update := func(edit func()) {
		mu.Lock()
		defer mu.Unlock()
		if edit(); news.text != nil && hasRanges {
			apply(news)
		}
	}
	wg.Go(func() {
		services.WatchRanges(ctx, k.api, func(ranges []netip.Prefix) { update(func() { news.services, hasRanges = ranges, true }) })
	})
	k.registry.WatchNetwork(ctx, func(n nodes.Network) {
		k.config.Log.Info("network config found", "in", n.Origin)
		update(func() { news.text = n.Text })
	}, report)
}

func (k *kubeSource) watchLeases(ctx context.Context, apply func(subnet.Update), report func(error)) {
	k.registry.Watch(ctx, apply, report)
}

func (k *kubeSource) claim(ctx context.Context, network subnet.Config, claim subnet.Claim) (holding, error) {
	h, err := k.registry.Claim(ctx, network, claim)
	if err != nil {
		return holding{}, err
	}
	return holding{lease: h.Lease, hold: h.Hold}, nil
}

func (k *kubeSource) place() subnet.Place                    { return k.registry.Place() }
func (*kubeSource) fits(r subnet.Range, p netip.Prefix) bool { return r.Covers(p) }
func (k *kubeSource) ready()                                 { k.registry.Ready() }
func (*kubeSource) networkRemedy() string                    { return "in the net-conf.json of twill's ConfigMap" }

func (k *kubeSource) addrs(ctx context.Context) []netip.Addr {
	server, err := url.Parse(k.api.Server)
	if err != nil {
		return nil
	}
	return lookUp(ctx, server.Hostname())
}

// kubeFeed has no endpoints to work out, since Kubernetes' controllers do that.
type kubeFeed struct {
	session *session
	catalog *services.Catalog
}

func (k *kubeSource) feed(s *session) feed {
	c := k.config.Kubernetes
	return kubeFeed{s, services.New(k.api, services.Config{
		Log: k.config.Log, Scheduler: c.Scheduler, LimitExternal: c.LimitExternal, ExternalRanges: c.ExternalRanges,
		Reserved: slices.Concat(s.network.Networks(), s.network.ServiceNetworks()),
	})}
}

func (f kubeFeed) watch(ctx context.Context, report func(error)) {
	f.catalog.Watch(ctx, f.session.router.Push, func(err error) {
		f.session.health.set(partCatalog, err)
		report(err)
	})
}

func (kubeFeed) offline()                           {}
func (kubeFeed) podsChanged()                       {}
func (kubeFeed) current() map[svc.ID][]svc.Endpoint { return nil }
func (f kubeFeed) warn(id svc.ID, text string)      { f.catalog.Warn(id, text) }
