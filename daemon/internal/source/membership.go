package source

import (
	"context"
	"log/slog"
	"net/netip"
	"slices"
	"time"

	"twill/internal/control/cluster"
	"twill/internal/control/pki"
	"twill/internal/control/server"
	"twill/internal/control/store"
	"twill/internal/reconcile/health"
	"twill/internal/reconcile/loop"
)

// membership follows twill's own servers as they come and go, and renews the node's certificate.
type membership struct {
	log                  *slog.Logger
	store                *store.Store
	dir                  string
	servers, certificate *health.Part
	renewal, restores    *loop.Loop
}

func newMembership(env *loop.Env, s *store.Store, dir string) *membership {
	m := &membership{log: env.Log, store: s, dir: dir}
	m.servers, m.certificate = env.Health.Warning("servers"), env.Health.Warning("certificate")
	m.renewal = env.New(loop.Options{Name: "certificate", Sync: m.renewIfDue})
	m.restores = env.New(loop.Options{
		Name:  "restores",
		Part:  env.Health.Warning("servers"),
		Sync:  func(context.Context) error { return server.In(dir).Trouble() },
		Every: 2 * time.Second,
	})
	return m
}

func (m *membership) followServers(ctx context.Context) error {
	cluster.Roster{Store: m.store}.WatchServers(ctx, func(servers []netip.Addr) {
		if urls := cluster.StoreURLs(servers); !slices.Equal(urls, m.store.Endpoints()) {
			m.log.Info("the servers have changed", "servers", servers)
			m.store.SetEndpoints(urls)
		}
		m.servers.Set(cluster.SaveServers(m.dir, servers))
	})
	return nil
}

// renewIfDue paces its own tries by what is left of the certificate, so that a cluster's nodes do not crowd the
// servers. It looks at least once a minute, since the clock may jump.
func (m *membership) renewIfDue(ctx context.Context) error {
	const soonest, latest = time.Second, time.Minute
	pause := latest
	credential, err := cluster.LoadCredential(m.dir)
	if err == nil {
		var renewed bool
		if renewed, err = renew(ctx, credential, server.In(m.dir)); renewed {
			m.log.Info("certificate renewed", "until", credential.Cert.NotAfter)
		}
		pause = max(time.Until(pki.RenewAt(credential.Cert)), time.Until(credential.Cert.NotAfter)/20)
	}
	m.certificate.Set(err)
	m.renewal.WakeIn(min(max(pause, soonest), latest))
	return nil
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
