package daemon

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"time"

	"twill/internal/control/cluster"
	"twill/internal/control/pki"
	"twill/internal/control/server"
	"twill/internal/reconcile/unwind"
)

// adoptCredential makes a node that has joined twill's own servers use them, under the name that
// they know it by, unless it is told of another store.
func (c *Config) adoptCredential() error {
	if !c.UsesDefaultStore() || c.Kubernetes.Enabled {
		return nil
	}
	credential, err := cluster.LoadCredential(c.Paths.StateDir)
	if errors.Is(err, cluster.ErrNotJoined) {
		return nil
	} else if err != nil {
		return err
	}
	c.Store, c.NodeName = credential.Store(), credential.Member().Name
	return nil
}

// keepMembership follows the servers as they come and go, and renews the node's certificate.
func (e *etcdSource) keepMembership(ctx context.Context) {
	var wg sync.WaitGroup
	defer unwind.Wait(&wg)
	dir := e.config.Paths.StateDir
	wg.Go(func() {
		cluster.Roster{Store: e.store}.WatchServers(ctx, func(servers []netip.Addr) {
			if urls := cluster.StoreURLs(servers); !slices.Equal(urls, e.store.Endpoints()) {
				e.config.Log.Info("the servers have changed", "servers", servers)
				e.store.SetEndpoints(urls)
			}
			e.health.set(partServers, cluster.SaveServers(dir, servers))
		})
	})
	for ctx.Err() == nil {
		// It looks often, since the clock may jump and the servers may be away.
		const soonest, latest = time.Second, time.Minute
		pause := latest
		credential, err := cluster.LoadCredential(dir)
		if err == nil {
			var renewed bool
			if renewed, err = renew(ctx, credential, server.In(dir)); renewed {
				e.config.Log.Info("certificate renewed", "until", credential.Cert.NotAfter)
			}
			pause = max(time.Until(pki.RenewAt(credential.Cert)), time.Until(credential.Cert.NotAfter)/20)
		}
		e.health.set(partCertificate, err)
		select {
		case <-ctx.Done():
		case <-time.After(min(max(pause, soonest), latest)):
		}
	}
}

// renew lets a server sign for itself when it must, since otherwise a cluster that was off for too
// long would have no one left who may make a token.
func renew(ctx context.Context, credential *cluster.Credential, disk server.Disk) (renewed bool, err error) {
	if !credential.InDate() {
		if seat, err := disk.Seat(); err == nil {
			err = credential.RenewFrom(seat)
			return err == nil, err
		}
	}
	return credential.RenewIfDue(ctx)
}
