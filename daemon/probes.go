package daemon

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"time"

	"golang.org/x/net/netutil"

	"twill/internal/node/localapi"
	"twill/internal/reconcile/retry"
)

// proxyGrace is how long services may go unprogrammed before balancers are told, as in kube-proxy.
const proxyGrace = time.Minute

// healthHandler serves the paths of flanneld's health port.
func (d *Daemon) healthHandler() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("/healthz", func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprintln(w, "twill is running") })
	mux.HandleFunc("/readyz", func(w http.ResponseWriter, _ *http.Request) {
		if why := d.health.unready(); why != nil {
			http.Error(w, "twill is not ready: "+why.Reason, http.StatusServiceUnavailable)
			return
		}
		_, _ = fmt.Fprintln(w, "twill is ready")
	})
	return mux
}

// keepProxyPort serves one of kube-proxy's ports, if it is wanted, once kube-proxy has no use for it.
func (d *Daemon) keepProxyPort(ctx context.Context, addr netip.AddrPort, p part) {
	if !addr.IsValid() {
		return
	}
	retry.Forever(ctx, func() {
		if kubeProxys := addr.Port() == 10256 || addr.Port() == 10249; kubeProxys && findRivals().kubeProxy {
			return
		}
		l, err := net.Listen("tcp", addr.String())
		if err != nil {
			d.health.set(p, fmt.Errorf("--%s: %w; stop what listens there, or choose another port", p, err))
			return
		}
		d.health.set(p, nil)
		server := newHTTPServer(d.proxyHandler(p == partProxyMode))
		defer context.AfterFunc(ctx, func() { _ = server.Close() })()
		_ = server.Serve(netutil.LimitListener(l, mostConnections)) // It ends when it is closed.
	})
}

// proxyHandler serves the paths of kube-proxy that balancers and scripts ask.
func (d *Daemon) proxyHandler(withMetrics bool) http.Handler {
	mux := http.NewServeMux()
	if withMetrics {
		mux.Handle(localapi.PathMetrics, d.metrics.Handler())
	}
	probe := func(asksEligible bool) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) {
			body := struct {
				LastUpdated  time.Time `json:"lastUpdated"`
				CurrentTime  time.Time `json:"currentTime"`
				Healthy      bool      `json:"healthy"`
				NodeEligible *bool     `json:"nodeEligible,omitempty"`
			}{CurrentTime: time.Now()}
			leaving := asksEligible && d.source.place().Leaving
			if asksEligible {
				body.NodeEligible = new(!leaving)
			}
			if s := d.session.Load(); s != nil {
				body.LastUpdated = s.router.LastUpdated()
			}
			status := http.StatusServiceUnavailable
			if body.Healthy = !body.LastUpdated.IsZero() && !d.health.failingFor(partServices, proxyGrace); body.Healthy && !leaving {
				status = http.StatusOK
			}
			reply(w, status, body)
		}
	}
	mux.HandleFunc("/healthz", probe(true))
	mux.HandleFunc("/livez", probe(false))
	mux.HandleFunc("/proxyMode", func(w http.ResponseWriter, _ *http.Request) {
		if s := d.session.Load(); s != nil {
			_, _ = fmt.Fprint(w, s.router.Engine())
			return
		}
		http.Error(w, "no engine has been chosen yet", http.StatusServiceUnavailable)
	})
	return mux
}
