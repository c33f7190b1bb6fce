package daemon

import (
	"fmt"
	"net/http"
	"time"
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

// proxyHandler serves the paths of kube-proxy that balancers and scripts ask.
func (d *Daemon) proxyHandler() http.Handler {
	mux := http.NewServeMux()
	probe := func(eligible *bool) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) {
			body := struct {
				LastUpdated  time.Time `json:"lastUpdated"`
				CurrentTime  time.Time `json:"currentTime"`
				Healthy      bool      `json:"healthy"`
				NodeEligible *bool     `json:"nodeEligible,omitempty"`
			}{CurrentTime: time.Now(), NodeEligible: eligible}
			if s := d.session.Load(); s != nil {
				body.LastUpdated = s.router.LastUpdated()
			}
			status := http.StatusServiceUnavailable
			if body.Healthy = !body.LastUpdated.IsZero() && !d.health.failingFor(partServices, proxyGrace); body.Healthy {
				status = http.StatusOK
			}
			reply(w, status, body)
		}
	}
	mux.HandleFunc("/healthz", probe(new(true)))
	mux.HandleFunc("/livez", probe(nil))
	mux.HandleFunc("/proxyMode", func(w http.ResponseWriter, _ *http.Request) {
		if s := d.session.Load(); s != nil {
			_, _ = fmt.Fprint(w, s.router.Engine())
			return
		}
		http.Error(w, "no engine has been chosen yet", http.StatusServiceUnavailable)
	})
	return mux
}
