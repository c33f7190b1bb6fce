// Package server runs one of a cluster's servers: an etcd member that looks after itself, behind a
// gate that holds each caller to its role, and the port at which machines join.
package server

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"net/netip"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3client"
	"golang.org/x/sync/errgroup"

	"twill/internal/control/cluster"
	"twill/internal/control/pki"
	"twill/internal/control/store"
	"twill/internal/linux/watchdog"
	"twill/internal/node/statefile"
)

// listenerLife is that of the certificates that a server makes for its own ports.
const listenerLife = 365 * 24 * time.Hour

// ErrRemoved ends a server that the others have put out.
var ErrRemoved = errors.New("this server was removed from the cluster; run `twill reset` here")

// Config is how a server runs.
type Config struct {
	Disk Disk
	Log  *slog.Logger
	// Quota, if set, replaces etcd's limit on the size of its database.
	Quota int64
	// Started, if set, is called once the server listens.
	Started func()
	// Supervisor hears that it is alive.
	Supervisor watchdog.Supervisor
}

type server struct {
	Config
	seat   cluster.Seat
	etcd   *embed.Etcd
	roster cluster.Roster
	// certificate is that of the control and store ports.
	certificate atomic.Pointer[tls.Certificate]
}

// Run serves until the context ends.
func Run(ctx context.Context, c Config) error {
	lock, err := c.Disk.lock()
	if err != nil {
		return err
	}
	defer lock.Close()
	s := &server{Config: c}
	if s.seat, err = c.Disk.Seat(); err != nil {
		return err
	}
	if err := c.Disk.Fenced(s.seat); err != nil {
		return err
	}
	if err := s.renewCertificates(); err != nil {
		return err
	}
	if err := c.Disk.dropUnplanted(s.seat); err != nil {
		return err
	}
	if s.etcd, err = startEtcd(c, s.seat); err != nil {
		return err
	}
	defer s.etcd.Close()
	s.roster = cluster.Roster{Store: store.Within(v3client.New(s.etcd.Server))}
	defer s.roster.Close()
	if err := s.plant(ctx); err != nil {
		return err
	}
	return s.serve(ctx)
}

// plant fills a new store, before any caller is let in.
func (s *server) plant(ctx context.Context) error {
	path := s.Disk.seed(s.seat)
	content, err := cluster.BackupFormat.Load(path)
	if errors.Is(err, fs.ErrNotExist) {
		return s.Disk.dropOtherStores(s.seat)
	} else if err != nil {
		return err
	}
	select {
	case <-s.etcd.Server.ReadyNotify():
	case <-ctx.Done():
		return ctx.Err()
	}
	if err := content.Restore(ctx, s.roster.Store); err != nil {
		return err
	}
	return errors.Join(statefile.RemoveDurably(path), s.Disk.dropOtherStores(s.seat))
}

// serve does not wait for a quorum: without one, a backup can still be taken.
func (s *server) serve(ctx context.Context) error {
	var listeners [2]net.Listener
	for i, port := range []uint16{cluster.StorePort, cluster.ControlPort} {
		l, err := net.Listen("tcp", netip.AddrPortFrom(s.seat.ListenAddr(), port).String())
		if err != nil {
			return err
		}
		defer l.Close()
		listeners[i] = l
	}
	g, running := errgroup.WithContext(ctx)
	g.Go(func() error { return newGate(s).serve(running, listeners[0]) })
	g.Go(func() error { return s.serveControl(running, listeners[1]) })
	g.Go(func() error { return s.keepUp(running) })
	g.Go(func() error { return s.fenceFormerServers(running) })
	g.Go(func() error {
		if s.Started != nil {
			s.Started()
		}
		s.Supervisor.Watch(running, func(ctx context.Context) error {
			_, err := s.localMember(ctx, "")
			return err
		})
		return nil
	})
	s.Log.Info("server started", "address", s.seat.Address)
	if err := g.Wait(); ctx.Err() == nil {
		return err
	}
	return nil
}

// renewCertificates makes new ones for the server's ports, if they are due. etcd reads its files
// at each handshake.
func (s *server) renewCertificates() error {
	if c := s.certificate.Load(); c != nil && time.Now().Before(pki.RenewAt(c.Leaf)) && time.Now().After(c.Leaf.NotBefore) {
		return nil
	}
	own, err := s.seat.Authority.NewListener(s.seat.Address, listenerLife)
	if err != nil {
		return err
	}
	peer, err := s.seat.PeerAuthority.NewListener(s.seat.Address, listenerLife)
	if err != nil {
		return err
	}
	pair, err := peer.MarshalText()
	for name, text := range map[string][]byte{peerPairFile: pair, peerAuthorityFile: pki.EncodeCert(s.seat.PeerAuthority.Cert)} {
		if err == nil {
			_, err = statefile.Write(s.Disk.of(s.seat, name), text, 0o600)
		}
	}
	if err != nil {
		return fmt.Errorf("renew the server's certificates: %w", err)
	}
	s.certificate.Store(own.TLS(s.seat.Authority.Cert))
	return nil
}

func (s *server) tlsConfig(auth tls.ClientAuthType) *tls.Config {
	return &tls.Config{
		MinVersion: tls.VersionTLS13, ClientAuth: auth, ClientCAs: pki.Pool(s.seat.Authority.Cert), SessionTicketsDisabled: true,
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return s.certificate.Load(), nil },
	}
}
