// Package etcdserver runs a single etcd member inside the calling process.
package etcdserver

import (
	"cmp"
	"context"
	"fmt"
	"net/url"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	"go.etcd.io/etcd/server/v3/embed"
	"go.uber.org/zap"
)

// Config says where the member keeps its data and listens.
type Config struct {
	Dir string
	// Listen holds the URLs for clients.
	Listen []url.URL
	// TLS serves the https URLs.
	TLS transport.TLSInfo
	// Volatile skips fsync, for a store that is thrown away.
	Volatile bool
	// TokenSeconds, if set, is how long a user's token lasts while it is not used.
	TokenSeconds uint
}

// A Server is a running member.
type Server struct{ etcd *embed.Etcd }

// Start runs the member and waits until it serves. Its sockets are opened on the calling thread,
// and so in that thread's network namespace.
func Start(ctx context.Context, c Config) (*Server, error) {
	config := embed.NewConfig()
	config.Dir, config.UnsafeNoFsync = c.Dir, c.Volatile
	config.ListenClientUrls, config.AdvertiseClientUrls, config.ClientTLSInfo = c.Listen, c.Listen, c.TLS
	config.ListenPeerUrls = nil // A lone member has no peer to hear from.
	config.EnableGRPCGateway = false
	config.AuthTokenTTL = cmp.Or(c.TokenSeconds, config.AuthTokenTTL)
	// Nor has it anyone to lose an election to, so it need not wait long before it holds one.
	config.TickMs, config.ElectionMs = 20, 200
	config.ZapLoggerBuilder = embed.NewZapLoggerBuilder(zap.NewNop())
	etcd, err := embed.StartEtcd(config)
	if err != nil {
		return nil, fmt.Errorf("start etcd: %w", err)
	}
	select {
	case <-etcd.Server.ReadyNotify():
		return &Server{etcd}, nil
	case <-ctx.Done():
		etcd.Close()
		return nil, fmt.Errorf("start etcd: %w", context.Cause(ctx))
	}
}

// Stop ends the member at once, without waiting for its clients to leave.
func (s *Server) Stop() {
	s.etcd.Server.HardStop()
	s.etcd.Close()
}
