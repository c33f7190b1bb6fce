package store

import (
	"context"
	"errors"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/connectivity"

	"twill/internal/reconcile/retry"
)

// pageSize keeps one answer to a few megabytes. etcd counts the rest of the span for each page,
// so much smaller ones would make a listing quadratic.
const pageSize = 10_000

// ErrDisconnected ends a watch whose connection broke.
var ErrDisconnected = errors.New("the connection broke")

// A Change is news of a span's keys.
type Change struct {
	// Full says that Put is every key there is.
	Full    bool
	Put     []*mvccpb.KeyValue
	Deleted []string
}

// List reads a span as it was at one revision, which it returns. A store without a network config
// gives ErrNoConfig, so that a wiped one is never taken for a cluster that has nothing.
func (s *Store) List(ctx context.Context, span Span, options ...clientv3.OpOption) ([]*mvccpb.KeyValue, int64, error) {
	var (
		kvs      []*mvccpb.KeyValue
		revision int64
	)
	configured := []clientv3.Cmp{clientv3.Compare(clientv3.Version(s.Keys.Config()), ">", 0)}
	for {
		response, err := s.Txn(ctx, configured, span.Get(append(options, clientv3.WithLimit(pageSize), clientv3.WithRev(revision))...))
		if err != nil {
			return nil, 0, err
		}
		if !response.Succeeded {
			return nil, 0, ErrNoConfig
		}
		if revision == 0 {
			revision = response.Header.Revision
		}
		page := response.Responses[0].GetResponseRange()
		if kvs = append(kvs, page.Kvs...); !page.More {
			return kvs, revision, nil
		}
		span.From = string(kvs[len(kvs)-1].Key) + "\x00"
	}
}

// Mirror reports all of a span and then each change to it, until the context ends. After any
// interruption it reports the whole span again. report hears why the mirror is stale, and nil
// once it is not.
func (s *Store) Mirror(ctx context.Context, span Span, apply func(Change), report func(error)) {
	retry.Forever(ctx, func() {
		kvs, revision, err := s.List(ctx, span)
		if err == nil {
			apply(Change{Full: true, Put: kvs})
			report(nil)
			err = s.Watch(ctx, span, revision, func(c Change) error {
				// Deleting the whole prefix is a wipe too.
				if len(c.Deleted) > 0 {
					if _, _, err := s.List(ctx, Key(s.Keys.Config())); err != nil {
						return err
					}
				}
				apply(c)
				return nil
			})
		}
		if ctx.Err() == nil && !errors.Is(err, rpctypes.ErrCompacted) {
			report(err)
		}
	})
}

// Watch reports the changes to a span after a revision, until apply or the connection fails. It
// does not resume on a new connection as etcd's client would: the store behind that one may have
// been wiped or restored, and a watch on a revision that it has not reached is silent.
func (s *Store) Watch(ctx context.Context, span Span, after int64, apply func(Change) error) error {
	client, err := s.Client()
	if err != nil {
		return err
	}
	// The watches of one stream share the token that it was opened with, which may have expired since.
	watcher := clientv3.NewWatcher(client)
	defer watcher.Close()
	g, ctx := errgroup.WithContext(ctx)
	g.Go(func() error {
		if client.ActiveConnection().WaitForStateChange(ctx, connectivity.Ready) {
			return s.Explain(ErrDisconnected)
		}
		return ctx.Err()
	})
	g.Go(func() error {
		for response := range watcher.Watch(clientv3.WithRequireLeader(ctx), span.From, clientv3.WithRange(span.To), clientv3.WithRev(after+1)) {
			if err := response.Err(); err != nil {
				return s.Explain(err)
			}
			if len(response.Events) == 0 {
				continue
			}
			if err := apply(fold(response.Events)); err != nil {
				return err
			}
		}
		return s.Explain(ErrDisconnected)
	})
	return g.Wait()
}

// fold keeps the last event of each key.
func fold(events []*clientv3.Event) Change {
	last := make(map[string]int, len(events))
	for i, e := range events {
		last[string(e.Kv.Key)] = i
	}
	var c Change
	for i, e := range events {
		switch {
		case last[string(e.Kv.Key)] != i:
		case e.Type == clientv3.EventTypeDelete:
			c.Deleted = append(c.Deleted, string(e.Kv.Key))
		default:
			c.Put = append(c.Put, e.Kv)
		}
	}
	return c
}
