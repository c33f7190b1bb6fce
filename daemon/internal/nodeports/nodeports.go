// Package nodeports answers outside load balancers, in kube-proxy's format, on each service's health-check node port.
package nodeports

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"net"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"time"

	"twill/internal/reconcile/loop"
	"twill/internal/reconcile/publish"
	"twill/svc"
)

// Inputs is what the server reads.
type Inputs struct {
	Services *publish.Map[svc.ID, *svc.Service]
	Self     *publish.Value[svc.Node]
	// Healthy says that the kernel has the services.
	Healthy *publish.Value[bool]
}

// A Server keeps the ports open.
type Server struct {
	in     Inputs
	loop   *loop.Loop
	closed publish.MapVar[svc.ID, string]

	// All below belongs to the loop.
	changes *publish.Cursor[svc.ID, *svc.Service]
	open    map[svc.ID]port
	serving sync.WaitGroup
}

type port struct {
	number uint16
	server *http.Server
}

// New returns one that opens no port until it is run.
func New(env *loop.Env, in Inputs) *Server {
	s := &Server{in: in, changes: in.Services.Follow(), open: map[svc.ID]port{}}
	s.loop = env.New(loop.Options{Name: "health-check-ports", Inputs: []publish.Source{in.Services}, Sync: s.follow})
	return s
}

// Closed says, of each service whose port cannot be opened, why that is.
func (s *Server) Closed() *publish.Map[svc.ID, string] { return &s.closed.Map }

// Run works until the context ends, and closes the ports.
func (s *Server) Run(ctx context.Context) error {
	err := s.loop.Run(ctx)
	for id := range s.open {
		s.close(id)
	}
	s.serving.Wait()
	return err
}

func (s *Server) follow(context.Context) error {
	change := s.changes.Next()
	touched := slices.AppendSeq(change.Deleted, maps.Keys(change.Put))
	// A port that was taken is tried again, as it is kube-proxy's until that has stopped.
	touched = slices.AppendSeq(touched, maps.Keys(s.closed.All()))
	wanted := map[svc.ID]uint16{}
	for _, id := range touched {
		if service, exists := s.in.Services.Get(id); exists && service.HealthCheckNodePort != 0 {
			wanted[id] = service.HealthCheckNodePort
		}
		if s.open[id].number != wanted[id] {
			s.close(id)
		}
	}
	failures := map[svc.ID]string{}
	for id, number := range wanted {
		if err := s.listen(id, number); err != nil {
			failures[id] = fmt.Sprint("its health-check port is closed: ", err)
			s.loop.WakeIn(2 * time.Second)
		}
	}
	s.closed.Replace(failures, change.Extent)
	return nil
}

func (s *Server) close(id svc.ID) {
	if p, isOpen := s.open[id]; isOpen {
		_ = p.server.Close() // It reports only a listener that was closed already.
		delete(s.open, id)
	}
}

func (s *Server) listen(id svc.ID, number uint16) error {
	if s.open[id].number == number {
		return nil
	}
	l, err := net.Listen("tcp", fmt.Sprintf(":%d", number))
	if err != nil {
		return err
	}
	server := &http.Server{
		Handler:           http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { s.answer(w, r, id) }),
		ReadHeaderTimeout: 10 * time.Second,
		IdleTimeout:       time.Minute,
	}
	s.open[id] = port{number: number, server: server}
	s.serving.Go(func() { _ = server.Serve(l) }) // It ends when it is closed.
	return nil
}

func (s *Server) answer(w http.ResponseWriter, r *http.Request, id svc.ID) {
	node := s.in.Self.Last()
	service, exists := s.in.Services.Get(id)
	local := r.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr).AddrPort().Addr().Unmap()
	if !exists || !local.IsLoopback() && !slices.Contains(node.NodePortAddrs, local) {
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
	body.Service.Namespace, body.Service.Name = service.Namespace, service.Name
	body.LocalEndpoints, body.Healthy = service.LocalEndpoints(node), s.in.Healthy.Last()
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.Header().Set("X-Load-Balancing-Endpoint-Weight", strconv.Itoa(body.LocalEndpoints))
	if body.LocalEndpoints == 0 || !body.Healthy {
		w.WriteHeader(http.StatusServiceUnavailable)
	}
	_ = json.NewEncoder(w).Encode(body) // The balancer may have gone.
}
