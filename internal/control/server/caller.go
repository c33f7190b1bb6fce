package server

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"twill/internal/control/cluster"
	"twill/internal/control/pki"
	"twill/subnet"
)

// localMember reads this server's own copy of the roster, which needs no quorum.
//
// An etcd that has been put out closes its database by itself, and such a read would then crash. It waits only for
// goroutines that are attached to it.
func (s *server) localMember(ctx context.Context, id subnet.NodeID) (m cluster.Member, err error) {
	read := make(chan struct{})
	s.etcd.Server.GoAttach(func() {
		defer close(read)
		m, err = s.roster.Member(ctx, id, clientv3.WithSerializable())
	})
	select {
	case <-read:
		return m, err
	case <-s.etcd.Server.StopNotify():
		return cluster.Member{}, rpctypes.ErrStopped
	}
}

// identify returns the member that presented a chain which TLS has verified. Its role is the lower
// of the certificate's and the roster's.
func (s *server) identify(ctx context.Context, chain []*x509.Certificate) (cluster.Member, error) {
	if len(chain) == 0 {
		return cluster.Member{}, errors.New("this needs a member's certificate; see `twill join`")
	}
	claimed, key := cluster.MemberOf(chain[0].Subject), pki.PinOf(chain[0].PublicKey)
	m, err := s.localMember(ctx, claimed.ID)
	if err == nil && (m.Key != key || m.Role < claimed.Role) {
		// It may have joined a moment ago, at another server.
		if latest, failure := s.roster.Member(ctx, claimed.ID); failure == nil || m.Key != key {
			m, err = latest, failure
		}
	}
	switch {
	case err != nil:
		return m, err
	case m.Key != key:
		return cluster.Member{}, fmt.Errorf("the cluster does not know node %q by this certificate; run `twill join` there with a new token", claimed.Name)
	case !m.Removed.IsZero():
		return m, m.ErrRemoved()
	}
	m.Role = min(m.Role, claimed.Role)
	return m, nil
}
