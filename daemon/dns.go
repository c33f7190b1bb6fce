package daemon

import (
	"context"
	"net/netip"
	"time"

	"twill/daemon/internal/names"
	"twill/daemon/internal/routing"
	"twill/internal/node/localapi"
	"twill/internal/node/statefile"
	"twill/internal/reconcile/retry"
	"twill/subnet"
)

// keepNames serves DNS on the pods' gateway. It calls opened once it has first tried, so that no
// pod starts before it is known whether there is a server to name.
func (s *session) keepNames(ctx context.Context, opened func()) {
	defer opened()
	if !s.config.DNS || s.config.Kubernetes.Enabled || s.router.Engine() == routing.Off {
		s.health.set(partNames, statefile.Remove(s.config.Paths.ResolvConf()))
		return
	}
	var gateways []netip.Addr
	for _, own := range s.lease.Subnets() {
		gateways = append(gateways, subnet.Gateway(own))
	}
	retry.Forever(ctx, func() {
		server, err := names.Listen(ctx, names.Config{Directory: s.directory, Addrs: gateways, Local: s.router.IsLocal, ResolvConf: s.config.ResolvConf})
		if err == nil {
			defer server.Close()
			dns := &localapi.DNS{Servers: gateways, Search: names.Search(s.network.Domain, s.config.ResolvConf)}
			s.dns.Store(dns)
			_, err = statefile.Write(s.config.Paths.ResolvConf(), dns.ResolvConf(), 0o644)
		}
		s.health.set(partNames, err)
		if opened(); server == nil {
			return
		}
		// Before the services are loaded, a name would be denied that exists.
		for s.router.LastUpdated().IsZero() && ctx.Err() == nil {
			time.Sleep(settleTime)
		}
		server.Serve(ctx)
	})
}
