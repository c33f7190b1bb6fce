package api

import (
	"net/http"
	"strings"
	"time"

	"golang.org/x/time/rate"

	"twill/internal/node/localapi"
)

// These bound what a caller can cost the daemon. No request of ours has a body.
const (
	mostConnections   = 512
	longestRequest    = 8 << 10
	requestsPerSecond = 500
)

func newHTTPServer(h http.Handler) *http.Server {
	return &http.Server{Handler: http.MaxBytesHandler(h, 0), MaxHeaderBytes: longestRequest, ReadHeaderTimeout: 10 * time.Second, IdleTimeout: time.Minute}
}

// limitRate gives the plugin an allowance of its own, so that no script can keep pods from starting.
func limitRate(h http.Handler) http.Handler {
	plugin, others := rate.NewLimiter(requestsPerSecond, 2*requestsPerSecond), rate.NewLimiter(requestsPerSecond, 2*requestsPerSecond)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		limiter := others
		if path := r.URL.Path; path == localapi.PathNetwork || path == localapi.PathPodsChanged ||
			strings.HasPrefix(path, localapi.PathHostPorts) || strings.HasPrefix(path, localapi.PathIsolate) {
			limiter = plugin
		}
		if limiter.Allow() {
			h.ServeHTTP(w, r)
		} else {
			reply(w, http.StatusTooManyRequests, localapi.Error{Reason: "the daemon is asked too often; try again in a moment", Starting: true})
		}
	})
}
