// Package etcd keeps network policy in etcd: the policies and the namespaces' labels, which people write, and the pods,
// which each node publishes while a policy exists or a census asks for them.
package etcd

import (
	"context"
	"errors"
	"fmt"
	"strings"

	clientv3 "go.etcd.io/etcd/client/v3"

	"twill/internal/control/store"
	"twill/internal/node/statefile"
	"twill/internal/policy"
	"twill/internal/policy/document"
)

var (
	policyFormat    = statefile.Format[document.Document]{Version: 1}
	namespaceFormat = statefile.Format[document.Namespace]{Version: 1}
)

// A Store is the part of etcd that network policy has. It is safe for concurrent use.
type Store struct {
	store *store.Store
	keys  store.Keys
}

// New returns that of a connection.
func New(s *store.Store) *Store { return &Store{store: s, keys: s.Keys} }

// An Update is news of the policies.
type Update struct {
	// Full says that Put and Unreadable are every policy there is.
	Full    bool
	Put     map[policy.ID]document.Document
	Deleted []policy.ID
	// Unreadable says why each of some policies cannot be used.
	Unreadable map[policy.ID]error
}

func (s *Store) policyKey(id policy.ID) string { return s.keys.Policies() + id.String() }

func (s *Store) policyID(key string) (policy.ID, bool) {
	name, ok := strings.CutPrefix(key, s.keys.Policies())
	if namespace, rest, namespaced := strings.Cut(name, "/"); namespaced && namespace != "" {
		return policy.ID{Namespace: namespace, Name: rest}, ok
	}
	return policy.ID{Name: name}, ok
}

func decodePolicy(id policy.ID, value []byte) (document.Document, error) {
	d, err := policyFormat.Decode(value)
	switch {
	case err != nil:
		return d, err
	case d.ID() != id:
		return d, fmt.Errorf("its value is that of %q", d.ID())
	case !d.Whole():
		return d, errors.New("its value lacks the spec of its kind")
	}
	return d, nil
}

func (s *Store) update(c store.Change) Update {
	u := Update{Full: c.Full, Put: map[policy.ID]document.Document{}, Unreadable: map[policy.ID]error{}}
	for _, kv := range c.Put {
		id, isPolicy := s.policyID(string(kv.Key))
		if !isPolicy {
			continue
		}
		if d, err := decodePolicy(id, kv.Value); err != nil {
			u.Unreadable[id] = err
		} else {
			u.Put[id] = d
		}
	}
	for _, key := range c.Deleted {
		if id, isPolicy := s.policyID(key); isPolicy {
			u.Deleted = append(u.Deleted, id)
		}
	}
	return u
}

// Policies returns all of them.
func (s *Store) Policies(ctx context.Context) (Update, error) {
	kvs, _, err := s.store.List(ctx, store.Folder(s.keys.Policies()))
	return s.update(store.Change{Full: true, Put: kvs}), err
}

// WatchPolicies reports every policy and then each change, until the context ends. With them comes the number of the
// newest census under way, or 0. report hears why the news is stale, and nil once it is not.
func (s *Store) WatchPolicies(ctx context.Context, apply func(u Update, census int64), report func(error)) {
	censuses := map[string]int64{}
	span := store.Span{From: s.keys.Censuses(), To: store.Folder(s.keys.Policies()).To}
	s.store.Mirror(ctx, span, func(c store.Change) {
		if c.Full {
			clear(censuses)
		}
		for _, key := range c.Deleted {
			delete(censuses, key)
		}
		for _, kv := range c.Put {
			if key := string(kv.Key); strings.HasPrefix(key, s.keys.Censuses()) && clientv3.LeaseID(kv.Lease) != clientv3.NoLease {
				censuses[key] = kv.ModRevision
			}
		}
		var newest int64
		for _, number := range censuses {
			newest = max(newest, number)
		}
		apply(s.update(c), newest)
	}, report)
}
