package routing

import (
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"twill/svc"
)

// healthChecks answers outside balancers, in kube-proxy's format, on each service's health-check
// node port.
type healthChecks struct {
	node    *atomic.Pointer[svc.Node]
	healthy atomic.Bool
	checks  map[svc.ID]*healthCheck
	serving sync.WaitGroup
}

type healthCheck struct {
	service atomic.Pointer[svc.Service]
	// server is nil while the port cannot be opened, and err says why.
	server *http.Server
	err    error
}

func newHealthChecks(node *atomic.Pointer[svc.Node]) *healthChecks {
	return &healthChecks{node: node, checks: map[svc.ID]*healthCheck{}}
}

func (h *healthChecks) setHealthy(healthy bool) { h.healthy.Store(healthy) }

// set follows a service, which is nil once it has gone.
func (h *healthChecks) set(id svc.ID, s *svc.Service) {
	check := h.checks[id]
	if check != nil && (s == nil || s.HealthCheckNodePort != check.service.Load().HealthCheckNodePort) {
		if check.server != nil {
			_ = check.server.Close() // It reports only a listener that was closed already.
		}
		delete(h.checks, id)
		check = nil
	}
	switch {
	case check != nil:
		check.service.Store(s)
	case s != nil && s.HealthCheckNodePort != 0:
		h.checks[id] = new(healthCheck)
		h.checks[id].service.Store(s)
		h.open(h.checks[id])
	}
}

// retry opens the ports that were taken, as they are until kube-proxy has stopped.
func (h *healthChecks) retry() {
	for _, check := range h.checks {
		if check.server == nil {
			h.open(check)
		}
	}
}

func (h *healthChecks) open(check *healthCheck) {
	l, err := net.Listen("tcp", fmt.Sprintf(":%d", check.service.Load().HealthCheckNodePort))
	if check.err = err; err != nil {
		return
	}
	server := &http.Server{ReadHeaderTimeout: 10 * time.Second, IdleTimeout: time.Minute, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		h.answer(w, r, check.service.Load())
	})}
	check.server = server
	h.serving.Go(func() { _ = server.Serve(l) }) // It ends when it is closed.
}

func (h *healthChecks) answer(w http.ResponseWriter, r *http.Request, s *svc.Service) {
	node := h.node.Load()
	local := r.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr).AddrPort().Addr().Unmap()
	if !local.IsLoopback() && !slices.Contains(node.NodePortAddrs, local) {
		panic(http.ErrAbortHandler) // The way to hang up without an answer.
	}
	var body struct {
		Service struct {
			Namespace string `json:"namespace"`
			Name      string `json:"name"`
		} `json:"service"`
		LocalEndpoints int  `json:"localEndpoints"`
		Healthy        bool `json:"serviceProxyHealthy"`
	}
	body.Service.Namespace, body.Service.Name = s.Namespace, s.Name
	body.LocalEndpoints, body.Healthy = s.LocalEndpoints(*node), h.healthy.Load()
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.Header().Set("X-Load-Balancing-Endpoint-Weight", strconv.Itoa(body.LocalEndpoints))
	if body.LocalEndpoints == 0 || !body.Healthy {
		w.WriteHeader(http.StatusServiceUnavailable)
	}
	_ = json.NewEncoder(w).Encode(body) // The balancer may have gone.
}

func (h *healthChecks) close() {
	for id := range h.checks {
		h.set(id, nil)
	}
	h.serving.Wait()
}
