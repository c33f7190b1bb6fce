// Package store is twill's connection to etcd, and the names of the keys that it keeps there.
package store

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/url"
	"os"
	"strings"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const (
	// requestTimeout bounds one request, of which the largest reads a few thousand services.
	requestTimeout = 15 * time.Second
	// keepAlive is gRPC's shortest interval for finding a silent connection dead.
	keepAlive = 10 * time.Second
	// longestRedial replaces gRPC's two minutes, for which a node would ignore a store that is back.
	longestRedial = time.Second
)

// ErrNoConfig reports a store that holds no network config: a new one, or one that was wiped.
var ErrNoConfig = errors.New("the store holds no network config; write one with: twill network set --network 10.244.0.0/16")

// Settings says how to reach etcd.
type Settings struct {
	Endpoints []string `json:"endpoints"`
	Prefix    string   `json:"prefix"`
	CAFile    string   `json:"caFile,omitempty"`
	CertFile  string   `json:"certFile,omitempty"`
	KeyFile   string   `json:"keyFile,omitempty"`
	Username  string   `json:"username,omitempty"`
	Password  string   `json:"password,omitempty"`
}

// DefaultSettings returns flannel's defaults.
func DefaultSettings() Settings {
	return Settings{Endpoints: []string{"http://127.0.0.1:4001", "http://127.0.0.1:2379"}, Prefix: "/coreos.com/network"}
}

// Hosts returns the host and port of each endpoint. It checks their form.
func (s Settings) Hosts() ([]string, error) {
	if len(s.Endpoints) == 0 {
		return nil, errors.New("--etcd-endpoints is empty; give a URL such as http://192.0.2.1:2379")
	}
	var hosts []string
	for i, endpoint := range s.Endpoints {
		if !strings.Contains(endpoint, "://") {
			endpoint = "http://" + endpoint
		}
		// The text is not quoted: it may hold a password.
		switch u, err := url.Parse(endpoint); {
		case err == nil && u.User != nil:
			return nil, fmt.Errorf("--etcd-endpoints: entry %d holds a user; use --etcd-username and --etcd-password", i+1)
		case err == nil && (u.Scheme == "unix" || u.Scheme == "unixs"):
		case err != nil || u.Port() == "" || u.Scheme != "http" && u.Scheme != "https":
			return nil, fmt.Errorf("--etcd-endpoints: entry %d is not a URL such as http://192.0.2.1:2379", i+1)
		default:
			hosts = append(hosts, u.Host)
		}
	}
	return hosts, nil
}

func (s Settings) tlsConfig() (*tls.Config, error) {
	if s.CAFile == "" && s.CertFile == "" && s.KeyFile == "" {
		return nil, nil
	}
	config := &tls.Config{MinVersion: tls.VersionTLS12}
	if s.CAFile != "" {
		pem, err := os.ReadFile(s.CAFile)
		if err != nil {
			return nil, fmt.Errorf("--etcd-cafile: %w", err)
		}
		if config.RootCAs = x509.NewCertPool(); !config.RootCAs.AppendCertsFromPEM(pem) {
			return nil, fmt.Errorf("--etcd-cafile: %s holds no PEM certificate", s.CAFile)
		}
	}
	if s.CertFile != "" || s.KeyFile != "" {
		// Read at each handshake, so that a renewed certificate needs no restart.
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
			pair, err := tls.LoadX509KeyPair(s.CertFile, s.KeyFile)
			return &pair, err
		}
		if _, err := config.GetClientCertificate(nil); err != nil {
			return nil, fmt.Errorf("--etcd-certfile and --etcd-keyfile must name a certificate and its key: %w", err)
		}
	}
	return config, nil
}

// A Store is a connection to etcd that is made at its first use. It is safe for concurrent use.
type Store struct {
	Keys   Keys
	config clientv3.Config

	mu     sync.Mutex
	client *clientv3.Client
}

// Open checks the settings. It does not connect.
func Open(s Settings) (*Store, error) {
	if _, err := s.Hosts(); err != nil {
		return nil, err
	}
	if (s.Username == "") != (s.Password == "") {
		return nil, errors.New("--etcd-username and --etcd-password go together; give both")
	}
	tlsConfig, err := s.tlsConfig()
	if err != nil {
		return nil, err
	}
	redial := backoff.DefaultConfig
	redial.BaseDelay, redial.MaxDelay = longestRedial/10, longestRedial
	return &Store{Keys: Keys(strings.TrimRight(s.Prefix, "/")), config: clientv3.Config{
		Endpoints: s.Endpoints, TLS: tlsConfig, Username: s.Username, Password: s.Password,
		DialKeepAliveTime: keepAlive, DialKeepAliveTimeout: keepAlive / 2,
		Logger: zap.NewNop(),
		DialOptions: []grpc.DialOption{
			grpc.WithConnectParams(grpc.ConnectParams{Backoff: redial, MinConnectTimeout: keepAlive / 2}),
			grpc.WithChainUnaryInterceptor(failFast),
		},
	}}, nil
}

// failFast makes a request to a store that cannot be reached end at once, with the real cause.
// etcd's client would wait out the deadline and then report only that.
func failFast(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	err := invoke(ctx, method, req, reply, cc, append(opts, grpc.WaitForReady(false))...)
	// The client retries this code a hundred times unless it is etcd's own.
	if s := status.Convert(err); s.Code() == codes.Unavailable && !strings.HasPrefix(s.Message(), "etcdserver:") ||
		s.Code() == codes.DeadlineExceeded {
		return errors.New(s.Message())
	}
	return err
}

// Client returns the connection.
func (s *Store) Client() (*clientv3.Client, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.client == nil {
		client, err := clientv3.New(s.config)
		if err != nil {
			return nil, s.Explain(err)
		}
		s.client = client
	}
	return s.client, nil
}

// Txn runs one transaction.
func (s *Store) Txn(ctx context.Context, conditions []clientv3.Cmp, ops ...clientv3.Op) (*clientv3.TxnResponse, error) {
	client, err := s.Client()
	if err != nil {
		return nil, err
	}
	response, err := client.Txn(ctx).If(conditions...).Then(ops...).Commit()
	return response, s.Explain(err)
}

// Explain adds the store's address to an error of its client and, where known, the remedy.
func (s *Store) Explain(err error) error {
	remedy := "check that etcd runs there, and the --etcd-* flags"
	switch {
	case err == nil || errors.Is(err, context.Canceled):
		return err
	case errors.Is(err, rpctypes.ErrAuthFailed), errors.Is(err, rpctypes.ErrUserEmpty):
		remedy = "check --etcd-username and --etcd-password"
	case errors.Is(err, rpctypes.ErrPermissionDenied):
		remedy = "let the user read and write the prefix " + string(s.Keys) + "/"
	case errors.Is(err, rpctypes.ErrNoSpace):
		remedy = "compact and defragment etcd, then disarm its alarm"
	}
	return Failure{fmt.Errorf("etcd at %s: %w; %s", strings.Join(s.config.Endpoints, ","), err, remedy)}
}

// A Failure is a request that the store did not serve, as opposed to an unwelcome answer.
type Failure struct{ error }

func (f Failure) Unwrap() error { return f.error }

// Close ends the connection.
func (s *Store) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.client != nil {
		_ = s.client.Close() // It reports only that it was cancelled.
	}
}
