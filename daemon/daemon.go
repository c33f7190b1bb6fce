// Package daemon runs one node: it holds the node's subnet, keeps the routes to its peers and
// services in the kernel, and tells the CNI plugin and the operator how things stand.
//
// Whatever goes wrong after the start is reported and tried again; the daemon does not exit for it.
// Exit removes nothing, so the traffic that the kernel carries goes on.
package daemon

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"reflect"
	"sync"
	"sync/atomic"
	"time"

	"twill/daemon/internal/metrics"
	"twill/internal/linux/watchdog"
	"twill/internal/reconcile/repair"
	"twill/internal/reconcile/retry"
	"twill/internal/reconcile/unwind"
	"twill/internal/reconcile/wake"
	"twill/subnet"
)

// storePatience is how long a node waits for a silent store before it goes on from its saved state.
const storePatience = 2 * time.Second

// errRestart ends a session whose premises have changed, so that another starts at once.
var errRestart = errors.New("starting afresh")

// A Daemon is one node.
type Daemon struct {
	config Config
	source source
	// etcd is the source, or nil in Kubernetes.
	etcd    *etcdSource
	health  *health
	metrics *metrics.Metrics
	repairs *repair.Keeper
	tail    *logTail
	started time.Time
	state   *state

	// network holds the network config in force, and networkChanged announces another.
	network        atomic.Pointer[subnet.Config]
	networkChanged wake.Signal
	// storeUp says that the store answers, whether or not with a good config.
	storeUp atomic.Bool
	// session is the one that is serving, or nil.
	session atomic.Pointer[session]
}

// New checks the config and changes nothing.
func New(c Config) (*Daemon, error) {
	if err := errors.Join(c.adoptCredential(), c.Check()); err != nil {
		return nil, err
	}
	tail := new(logTail)
	c.Log = slog.New(slog.NewMultiHandler(c.Log.Handler(), slog.NewTextHandler(tail, nil)))
	d := &Daemon{config: c, health: newHealth(c.Log), tail: tail, networkChanged: wake.New()}
	d.metrics = metrics.New(d.snapshot)
	d.repairs = repair.NewKeeper(c.Log, d.metrics.Repaired)
	var err error
	if c.Kubernetes.Enabled {
		d.source, err = newKubeSource(&d.config)
	} else {
		d.etcd, err = newEtcdSource(&d.config, d.health)
		d.source = d.etcd
	}
	if err != nil {
		return nil, err
	}
	return d, nil
}

// Run runs the node until the context ends. It fails only if it cannot start.
func (d *Daemon) Run(ctx context.Context) (err error) {
	if d.etcd != nil {
		defer d.etcd.store.Close()
	}
	if d.state, err = openState(d.config.Paths); err != nil {
		return err
	}
	defer d.state.close()
	d.started = time.Now()
	stopServing, err := d.listen()
	if err != nil {
		return err
	}
	defer stopServing()
	d.config.Log.Info("twill started", "version", d.config.Version, "node", d.config.NodeName, "id", d.state.id)

	var wg sync.WaitGroup
	defer unwind.Wait(&wg)
	wg.Go(func() { d.followNetwork(ctx) })
	wg.Go(func() { watchdog.Systemd.Watch(ctx, d.alive) })
	wg.Go(func() { d.source.run(ctx) })
	wg.Go(func() { d.keepProxyPort(ctx, d.config.ProxyHealth, partProxyHealth) })
	wg.Go(func() { d.keepProxyPort(ctx, d.config.ProxyMode, partProxyMode) })
	select {
	case <-ctx.Done():
	case <-d.networkChanged:
	}
	retry.Forever(ctx, func() {
		switch err := d.serve(ctx, *d.network.Load()); {
		case errors.Is(err, errRestart):
			d.config.Log.Info("the node's set-up has changed", "cause", err)
		case ctx.Err() == nil:
			d.health.set(partNode, err)
		}
	})
	return nil
}

// alive returns once the loops have shown that they are not stuck.
func (d *Daemon) alive(ctx context.Context) error {
	d.status(ctx)
	return ctx.Err()
}

// followNetwork keeps the network config current. The last good one stays in force when the
// store's is invalid, missing or out of reach.
func (d *Daemon) followNetwork(ctx context.Context) {
	var (
		mu      sync.Mutex
		invalid error
	)
	adopt := func(news networkNews) error {
		network, err := subnet.ParseConfig(news.text)
		if err != nil {
			return fmt.Errorf("the network config is invalid: %w; correct it %s", err, d.source.networkRemedy())
		}
		network.ServiceRanges = news.services
		if old := d.network.Swap(&network); !reflect.DeepEqual(old, &network) {
			d.networkChanged.Raise()
		}
		return nil
	}
	report := func(err error) {
		mu.Lock()
		defer mu.Unlock()
		d.storeUp.Store(!errors.Is(err, subnet.ErrUnreachable))
		err = errors.Join(err, invalid)
		if saved := d.state.get(); err != nil && d.network.Load() == nil && adopt(networkNews{saved.Network, saved.ServiceRanges}) == nil {
			d.config.Log.Info("using the saved network config until the store has a good one")
		}
		if d.network.Load() != nil {
			d.health.set(partStore, err)
		} else if err != nil {
			d.health.set(partNode, err)
		}
	}
	silence := time.AfterFunc(storePatience, func() { report(subnet.Unreachable(errors.New("waiting for the cluster's store to answer"))) })
	defer silence.Stop()
	d.source.watchNetwork(ctx, func(news networkNews) {
		silence.Stop()
		mu.Lock()
		if invalid = adopt(news); invalid == nil {
			d.state.update(d.health, func(s *savedState) { s.Network, s.ServiceRanges = bytes.Clone(news.text), news.services })
		}
		mu.Unlock()
		report(nil)
	}, func(err error) {
		silence.Stop()
		report(err)
	})
}
