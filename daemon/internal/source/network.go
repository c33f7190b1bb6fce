package source

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"sync"
	"time"

	"twill/internal/node/state"
	"twill/internal/reconcile/health"
	"twill/internal/reconcile/loop"
	"twill/internal/reconcile/publish"
	"twill/subnet"
)

// A NetworkWatcher is the part of a Store that has the network config.
type NetworkWatcher interface {
	WatchNetwork(ctx context.Context, apply func(NetworkNews), report func(error))
	// UseNetwork hears which config is in force.
	UseNetwork(subnet.Config)
	// NetworkRemedy says how the config is changed.
	NetworkRemedy() string
}

// NetworkNews is a network config, with the service networks if those are not in its text.
type NetworkNews struct {
	Text          []byte
	ServiceRanges []netip.Prefix
}

// Network publishes the network config. The last good one stays in force when the store's is invalid, missing or
// out of reach.
type Network struct {
	log    *slog.Logger
	store  NetworkWatcher
	folder *state.Folder
	// missing reports the store's trouble while the node has no config, and stale does so once it has one.
	missing, stale *health.Part

	config  publish.Var[subnet.Config]
	storeUp publish.Var[bool]

	// mu orders the store's news and the end of the wait for it.
	mu      sync.Mutex
	invalid error
}

// NewNetwork returns one that has no config until it is run.
func NewNetwork(env *loop.Env, store NetworkWatcher, folder *state.Folder) *Network {
	return &Network{
		log:     env.Log,
		store:   store,
		folder:  folder,
		missing: env.Health.Add(health.Spec{Name: "node", Blocking: true}),
		stale:   env.Health.Warning("store"),
	}
}

// Config is the network config in force.
func (n *Network) Config() *publish.Value[subnet.Config] { return &n.config.Value }

// StoreUp says whether the store answers, with a good config or not. It is unknown for the first moments.
func (n *Network) StoreUp() *publish.Value[bool] { return &n.storeUp.Value }

// Run works until the context ends.
func (n *Network) Run(ctx context.Context) error {
	silence := time.AfterFunc(Patience, n.reportSilence)
	defer silence.Stop()
	n.store.WatchNetwork(ctx, func(news NetworkNews) {
		n.take(news)
		n.report(nil)
	}, n.report)
	return nil
}

func (n *Network) take(news NetworkNews) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.storeUp.Set(true)
	n.invalid = n.adopt(news)
	if n.invalid == nil {
		n.folder.Update(func(s *state.Saved) { s.Network, s.ServiceRanges = bytes.Clone(news.Text), news.ServiceRanges })
	}
}

func (n *Network) adopt(news NetworkNews) error {
	config, err := subnet.ParseConfig(news.Text)
	if err != nil {
		return fmt.Errorf("the network config is invalid: %w; correct it %s", err, n.store.NetworkRemedy())
	}
	for _, note := range subnet.IgnoredFields(news.Text) {
		n.log.Warn("a field of the network config has no effect", "why", note)
	}
	config.ServiceRanges = news.ServiceRanges
	n.store.UseNetwork(config)
	n.config.Set(config)
	return nil
}

// reportSilence ends the wait for a store that has said nothing yet.
func (n *Network) reportSilence() {
	n.mu.Lock()
	defer n.mu.Unlock()
	if _, heard := n.storeUp.Get(); !heard {
		n.reportLocked(subnet.Unreachable(errors.New("waiting for the cluster's store to answer")))
	}
}

func (n *Network) report(err error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.reportLocked(err)
}

func (n *Network) reportLocked(err error) {
	n.storeUp.Set(!errors.Is(err, subnet.ErrUnreachable))
	err = errors.Join(err, n.invalid)
	if _, known := n.config.Get(); err != nil && !known {
		saved := n.folder.Saved()
		if n.adopt(NetworkNews{Text: saved.Network, ServiceRanges: saved.ServiceRanges}) != nil {
			n.missing.Set(err)
			return
		}
		n.log.Info("using the saved network config until the store has a good one")
	}
	n.stale.Set(err)
	n.missing.Set(nil)
}

// IsDown reports whether a StoreUp is known to be false.
func IsDown(storeUp *publish.Value[bool]) bool {
	up, known := storeUp.Get()
	return known && !up
}
