package server

import (
	"bytes"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"net/url"
	"strings"
	"syscall"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver/api/membership"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"twill/internal/control/cluster"
)

const (
	peerPairFile      = "peer.pem"
	peerAuthorityFile = "peer-ca.crt"
	// history is how long old values are kept. A node that falls further behind lists afresh.
	history = "10m"
)

// startEtcd runs the member with only its peer port open. Clients come through the gate.
func startEtcd(c Config, seat cluster.Seat) (*embed.Etcd, error) {
	at := func(addr netip.Addr, port uint16) []url.URL {
		return []url.URL{{Scheme: "https", Host: netip.AddrPortFrom(addr, port).String()}}
	}
	config := embed.NewConfig()
	config.Name, config.Dir, config.QuotaBackendBytes = seat.Address.String(), c.Disk.data(seat), c.Quota
	config.ListenPeerUrls, config.AdvertisePeerUrls = at(seat.ListenAddr(), cluster.PeerPort), at(seat.Address, cluster.PeerPort)
	config.ListenClientUrls, config.AdvertiseClientUrls, config.EnableGRPCGateway = nil, at(seat.Address, cluster.StorePort), false
	config.PeerTLSInfo = transport.TLSInfo{
		CertFile: c.Disk.of(seat, peerPairFile), KeyFile: c.Disk.of(seat, peerPairFile), TrustedCAFile: c.Disk.of(seat, peerAuthorityFile),
		// A peer with several addresses may dial from any of them.
		ClientCertAuth: true, SkipClientSANVerify: true,
	}
	config.TlsMinVersion = "TLS1.3"
	config.AutoCompactionMode, config.AutoCompactionRetention = embed.CompactorModePeriodic, history

	var members []string
	for _, addr := range append(seat.Peers, seat.Address) {
		members = append(members, addr.String()+"="+cluster.URL(addr, cluster.PeerPort))
	}
	if config.InitialCluster, config.InitialClusterToken = strings.Join(members, ","), seat.ID; len(seat.Peers) > 0 {
		config.ClusterState = embed.ClusterStateFlagExisting
	}
	encoder := zapcore.NewConsoleEncoder(zapcore.EncoderConfig{MessageKey: "message", ConsoleSeparator: " "})
	config.ZapLoggerBuilder = embed.NewZapLoggerBuilder(zap.New(zapcore.NewCore(encoder, zapcore.AddSync(etcdLog{c.Log}), zapcore.ErrorLevel)))

	etcd, err := embed.StartEtcd(config)
	if errors.Is(err, syscall.EADDRNOTAVAIL) {
		return nil, fmt.Errorf("this server is known at %s, which the machine does not have; give it that address again", seat.ListenAddr())
	} else if err != nil {
		return nil, fmt.Errorf("start the store: %w", err)
	}
	return etcd, nil
}

// etcdLog passes on etcd's errors.
type etcdLog struct{ log *slog.Logger }

func (l etcdLog) Write(line []byte) (int, error) {
	// Every stop closes the listeners.
	if !bytes.Contains(line, []byte("setting up serving from embedded etcd failed")) {
		l.log.Warn("etcd reports", "error", string(bytes.TrimSpace(line)))
	}
	return len(line), nil
}

// addressOf returns where one of etcd's members is.
func addressOf(m *membership.Member) netip.Addr {
	at, _ := netip.ParseAddrPort(strings.TrimPrefix(strings.Join(m.PeerURLs, ","), "https://")) // Ours all have this form.
	return at.Addr()
}

// seated returns etcd's member at an address, or nil.
func (s *server) seated(addr netip.Addr) *membership.Member {
	for _, m := range s.etcd.Server.Cluster().Members() {
		if addressOf(m) == addr {
			return m
		}
	}
	return nil
}
