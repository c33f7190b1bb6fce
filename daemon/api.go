package daemon

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/pprof"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/net/netutil"

	"twill/backend"
	"twill/internal/diagnose"
	"twill/internal/node/localapi"
	"twill/internal/node/pods"
	"twill/internal/node/statefile"
)

// listen serves the local API and the health port, until the returned function is called.
func (d *Daemon) listen() (stop func(), err error) {
	var (
		servers []*http.Server
		serving sync.WaitGroup
	)
	stop = func() {
		for _, s := range servers {
			_ = s.Close() // It reports only a listener that was closed already.
		}
		serving.Wait()
	}
	serve := func(l net.Listener, h http.Handler) {
		s := newHTTPServer(h)
		servers = append(servers, s)
		serving.Go(func() { _ = s.Serve(netutil.LimitListener(l, mostConnections)) }) // It ends when it is closed.
	}
	if d.config.Health.IsValid() {
		l, err := net.Listen("tcp", d.config.Health.String())
		if err != nil {
			return nil, fmt.Errorf("--healthz-port: %w; stop what listens there, or choose another port", err)
		}
		serve(l, d.healthHandler())
	}
	l, err := listenPrivately(d.config.Paths.RunDir, d.config.Paths.Socket())
	if err != nil {
		stop()
		return nil, fmt.Errorf("open the local API: %w", err)
	}
	serve(l, limitRate(d.localHandler()))
	return stop, nil
}

// listenPrivately opens a socket that only its owner may use. It hands out the store's password.
func listenPrivately(dir, path string) (net.Listener, error) {
	if conn, err := net.Dial("unix", path); err == nil {
		return nil, errors.Join(fmt.Errorf("another twill daemon listens on %s; stop it first", path), conn.Close())
	}
	if err := errors.Join(os.MkdirAll(dir, 0o700), statefile.Remove(path)); err != nil {
		return nil, err
	}
	// On Linux, the file takes the mode that the socket has before it is bound.
	config := net.ListenConfig{Control: func(_, _ string, c syscall.RawConn) (err error) {
		return errors.Join(c.Control(func(fd uintptr) { err = syscall.Fchmod(int(fd), 0o600) }), err)
	}}
	return config.Listen(context.Background(), "unix", path)
}

func reply[T any](w http.ResponseWriter, status int, body T) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // The caller may have gone.
}

func (d *Daemon) localHandler() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET "+localapi.PathStatus, func(w http.ResponseWriter, r *http.Request) { reply(w, http.StatusOK, d.status(r.Context())) })
	mux.HandleFunc("GET "+localapi.PathStore, func(w http.ResponseWriter, _ *http.Request) {
		if d.etcd == nil {
			reply(w, http.StatusConflict, localapi.Error{Reason: "this node's cluster keeps its state in Kubernetes; use kubectl"})
			return
		}
		reply(w, http.StatusOK, d.etcd.settings())
	})
	mux.HandleFunc("GET "+localapi.PathNetwork, d.whenReady(func(s *session, w http.ResponseWriter, _ *http.Request) {
		network := localapi.Network{Subnets: s.lease.Subnets(), Networks: s.network.Networks(), MTU: s.transport.MTU(), DNS: s.dns.Load()}
		if segmenter, ok := s.transport.(backend.Segmenter); ok {
			network.MaxSegments = segmenter.MaxSegments()
		}
		reply(w, http.StatusOK, network)
	}))
	mux.HandleFunc("GET "+localapi.PathHostPorts+"{veth}", d.whenReady(func(s *session, w http.ResponseWriter, r *http.Request) {
		if err := s.router.AwaitHostPorts(r.Context(), r.PathValue("veth")); err != nil {
			reply(w, http.StatusConflict, localapi.Error{Reason: err.Error()})
			return
		}
		reply(w, http.StatusOK, struct{}{})
	}))
	mux.HandleFunc("GET "+localapi.PathPodsChanged, d.whenReady(func(s *session, w http.ResponseWriter, _ *http.Request) {
		s.feed.podsChanged()
		reply(w, http.StatusOK, struct{}{})
	}))
	mux.HandleFunc("GET "+localapi.PathEndpoints, d.whenReady(func(s *session, w http.ResponseWriter, _ *http.Request) {
		reply(w, http.StatusOK, s.feed.current())
	}))
	mux.HandleFunc("GET "+localapi.PathPause+"{length}", func(w http.ResponseWriter, r *http.Request) {
		length, err := time.ParseDuration(r.PathValue("length"))
		if err != nil || length < 0 || length > localapi.LongestPause {
			reply(w, http.StatusBadRequest, localapi.Error{Reason: "a pause lasts from 0 to 24h"})
			return
		}
		d.repairs.Pause(length)
		reply(w, http.StatusOK, struct{}{})
	})
	d.handleDiagnosis(mux)
	return mux
}

// handleDiagnosis adds what must answer although the node is not ready.
func (d *Daemon) handleDiagnosis(mux *http.ServeMux) {
	inSession := func(path string, handle func(*session, http.ResponseWriter, *http.Request)) {
		mux.HandleFunc("GET "+path, func(w http.ResponseWriter, r *http.Request) {
			if s := d.session.Load(); s != nil {
				handle(s, w, r)
			} else {
				d.whenReady(handle)(w, r)
			}
		})
	}
	inSession(localapi.PathPeers, func(s *session, w http.ResponseWriter, _ *http.Request) {
		reply(w, http.StatusOK, s.monitor.Report(s.peers.sorted()))
	})
	inSession(localapi.PathProxied, func(s *session, w http.ResponseWriter, _ *http.Request) { reply(w, http.StatusOK, s.router.Proxied()) })
	inSession(localapi.PathIntent, func(s *session, w http.ResponseWriter, r *http.Request) {
		if node, err := s.describe(r.Context(), diagnose.DecodeQuery(r.URL.Query())); err != nil {
			reply(w, http.StatusServiceUnavailable, localapi.Error{Reason: err.Error()})
		} else {
			reply(w, http.StatusOK, node)
		}
	})
	mux.HandleFunc("GET "+localapi.PathLog, func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(d.tail.bytes()) })
	mux.Handle("GET "+localapi.PathMetrics, d.metrics.Handler())
	// The command line is left out, since it may hold the store's password.
	mux.HandleFunc("GET "+localapi.PathProfiles, pprof.Index)
	mux.HandleFunc("GET "+localapi.PathProfiles+"profile", pprof.Profile)
	mux.HandleFunc("GET "+localapi.PathProfiles+"trace", pprof.Trace)
}

func (d *Daemon) whenReady(handle func(*session, http.ResponseWriter, *http.Request)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		switch why, s := d.health.unready(), d.session.Load(); {
		case why != nil:
			reply(w, http.StatusServiceUnavailable, why)
		case s == nil:
			reply(w, http.StatusServiceUnavailable, localapi.Error{Reason: "the daemon is starting afresh", Starting: true})
		default:
			handle(s, w, r)
		}
	}
}

func (d *Daemon) status(ctx context.Context) localapi.Status {
	status := localapi.Status{
		Node: d.config.NodeName, ID: string(d.state.id), Version: d.config.Version, Started: d.started, Problems: d.health.problems(),
	}
	why := d.health.unready()
	if why != nil && why.Starting {
		status.Problems = append(status.Problems, localapi.Problem{Part: string(partNode), Message: why.Reason, Blocking: true})
	}
	for _, warning := range d.repairs.Warnings() {
		status.Problems = append(status.Problems, localapi.Problem{Part: string(partRepairs), Message: warning})
	}
	running, _ := pods.Veths(d.config.Paths) // The loop of the bridge's ports reports a failure.
	s := d.session.Load()
	if status.Ready, status.Pods = why == nil && s != nil, len(running); s == nil {
		return status
	}
	status.Backend, status.Engine = string(s.network.Backend.Type), string(s.router.Engine())
	if state := s.fastPath.Load(); state != nil {
		status.FastPath = *state
	}
	status.Subnets, status.MTU, status.Peers = s.lease.Subnets(), s.transport.MTU(), int(s.peerCount.Load())
	for _, r := range s.network.Ranges {
		uplink := s.underlay[r.Family()]
		status.Uplinks = append(status.Uplinks, localapi.Uplink{Interface: uplink.Name, Address: uplink.Addr, PublicIP: uplink.PublicIP})
	}
	status.DNS, status.EngineReason = s.dns.Load(), s.router.EngineReason()
	summary := s.router.Summary(ctx)
	status.Services, status.Frontends = summary.Services, summary.Frontends
	for _, notice := range summary.Notices {
		status.Problems = append(status.Problems, localapi.Problem{Part: string(partServices), Message: notice})
	}
	return status
}
