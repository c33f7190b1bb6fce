package store

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// ErrRaced reports that someone else wrote between a read and the write that rests on it.
var ErrRaced = errors.New("the store changed meanwhile")

// Untouched holds unless a key that the span now has was written after a revision.
func (s Span) Untouched(revision int64) clientv3.Cmp {
	return clientv3.Compare(clientv3.ModRevision(s.From), "<", revision+1).WithRange(s.To)
}

// Swap runs operations in one transaction, and returns ErrRaced unless all the conditions hold.
func (s *Store) Swap(ctx context.Context, conditions []clientv3.Cmp, ops ...clientv3.Op) error {
	response, err := s.Txn(ctx, conditions, ops...)
	if err == nil && !response.Succeeded {
		return ErrRaced
	}
	return err
}

// UntilUnraced repeats a read and a write for as long as they end in ErrRaced. The pauses are random,
// so that writers who have collided do not collide again.
func UntilUnraced(try func() error) error {
	for pause := time.Millisecond; ; pause = min(2*pause, time.Second/2) {
		if err := try(); !errors.Is(err, ErrRaced) {
			return err
		}
		time.Sleep(rand.N(pause))
	}
}
