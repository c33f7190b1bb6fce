package daemon

import (
	"context"
	"net"
	"net/netip"
	"sync"

	"twill/daemon/internal/endpoints"
	"twill/internal/control/store"
	"twill/internal/reconcile/unwind"
	"twill/subnet"
	"twill/subnet/etcd"
	"twill/svc"
	services "twill/svc/etcd"
)

type etcdSource struct {
	config   *Config
	health   *health
	store    *store.Store
	registry *etcd.Registry
}

func newEtcdSource(c *Config, h *health) (*etcdSource, error) {
	s, err := store.Open(c.Store)
	if err != nil {
		return nil, err
	}
	return &etcdSource{c, h, s, etcd.New(s)}, nil
}

func (e *etcdSource) run(ctx context.Context) {
	if e.store.Own {
		e.keepMembership(ctx)
	}
}

func (e *etcdSource) watchNetwork(ctx context.Context, apply func(networkNews), report func(error)) {
	e.registry.WatchConfig(ctx, func(text []byte) { apply(networkNews{text: text}) }, report)
}

func (e *etcdSource) watchLeases(ctx context.Context, apply func(subnet.Update), report func(error)) {
	e.registry.Watch(ctx, apply, report)
}

func (e *etcdSource) claim(ctx context.Context, network subnet.Config, claim subnet.Claim) (holding, error) {
	h, err := e.registry.Claim(ctx, network, claim, e.config.LeaseTTL)
	if err != nil {
		return holding{}, err
	}
	return holding{h.Lease, func(ctx context.Context) error { return h.Hold(ctx, e.config.renewAfter()) }, h.Leave}, nil
}

func (*etcdSource) place() subnet.Place                      { return subnet.Place{} }
func (*etcdSource) fits(r subnet.Range, p netip.Prefix) bool { return r.Holds(p) }
func (*etcdSource) ready()                                   {}
func (*etcdSource) networkRemedy() string                    { return "with `twill network set`" }

// settings returns how the daemon now reaches the store.
func (e *etcdSource) settings() store.Settings {
	settings := e.config.Store
	settings.Endpoints = e.store.Endpoints()
	return settings
}

func (e *etcdSource) addrs(ctx context.Context) []netip.Addr { return storeAddrs(ctx, e.settings()) }

func storeAddrs(ctx context.Context, settings store.Settings) (addrs []netip.Addr) {
	hosts, _ := settings.Hosts() // Opening the store checks them.
	for _, hostPort := range hosts {
		host, _, _ := net.SplitHostPort(hostPort)
		addrs = append(addrs, lookUp(ctx, host)...)
	}
	return addrs
}

// etcdFeed passes the store's services through the keeper of their endpoints.
type etcdFeed struct {
	source  *etcdSource
	session *session
	keeper  *endpoints.Keeper
}

func (e *etcdSource) feed(s *session) feed {
	return etcdFeed{e, s, endpoints.New(endpoints.Config{
		ID: s.state.id, Node: s.config.NodeName, Zone: s.zone, Paths: s.config.Paths, Log: s.config.Log,
		Push:    func(u svc.Update) { s.router.Push(u) },
		Publish: services.New(e.store).Publish,
		Report:  func(err error) { s.health.set(partEndpoints, err) },
	})}
}

func (f etcdFeed) watch(ctx context.Context, report func(error)) {
	var wg sync.WaitGroup
	defer unwind.Wait(&wg)
	wg.Go(func() { f.keeper.Run(ctx) })
	wg.Go(func() { f.source.registry.WatchLive(ctx, f.keeper.SetLive) })
	services.New(f.source.store).Watch(ctx, f.keeper.Take, report)
}

func (f etcdFeed) offline()                           { f.keeper.Recall(f.session.router.Saved) }
func (f etcdFeed) podsChanged()                       { f.keeper.PodsChanged() }
func (f etcdFeed) current() map[svc.ID][]svc.Endpoint { return f.keeper.Current() }
func (etcdFeed) warn(svc.ID, string)                  {}
