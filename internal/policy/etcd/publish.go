package etcd

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	clientv3 "go.etcd.io/etcd/client/v3"

	"twill/internal/control/store"
	"twill/internal/node/statefile"
	"twill/internal/reconcile/publish"
	"twill/subnet"
)

const (
	// markerName is the key, beside a node's pods, that says that it has published them all.
	markerName = "published"
	// largestPod keeps one pod's labels from holding up the others', and from filling every node's memory.
	largestPod = 64 << 10
)

var markerFormat = statefile.Format[marker]{Version: 1}

type marker struct {
	// Census is the number of the newest census that the node had heard of.
	Census int64 `json:"census"`
}

// ErrTooLarge reports a pod that was left out while the others were published.
var ErrTooLarge = errors.New("its labels take more than 64 KiB, so no other node's policy can pick it; remove some")

// Published is what the store holds of one node's pods, by key.
type Published = publish.MapVar[string, string]

func (s *Store) folder(node subnet.NodeID) string { return s.keys.Pods() + string(node) + "/" }

// WatchPublished keeps a copy of what a node has published, until the context ends. The copy is unknown while it is stale.
func (s *Store) WatchPublished(ctx context.Context, node subnet.NodeID, to *Published) {
	defer to.Replace(nil, publish.Unknown)
	s.store.Mirror(ctx, store.Folder(s.folder(node)), func(c store.Change) {
		put := map[string]string{}
		for _, kv := range c.Put {
			put[string(kv.Key)] = string(kv.Value)
		}
		if c.Full {
			to.Replace(put, publish.Complete)
		} else {
			to.Apply(publish.Change[string, string]{Put: put, Deleted: c.Deleted, Extent: publish.Complete})
		}
	}, func(err error) {
		if err != nil {
			to.Replace(nil, publish.Unknown)
		}
	})
}

// Publish writes the difference between a node's pods, by their veths' names, and what it has published. The marker
// comes last, and answers a census.
func (s *Store) Publish(ctx context.Context, node subnet.NodeID, pods map[string]Pod, census int64, have map[string]string) error {
	var (
		puts    []clientv3.Op
		skipped []error
	)
	stale := maps.Clone(have)
	put := func(name string, value []byte) {
		key := s.folder(node) + name
		delete(stale, key)
		if have[key] != string(value) {
			puts = append(puts, clientv3.OpPut(key, string(value)))
		}
	}
	for _, veth := range slices.Sorted(maps.Keys(pods)) {
		switch value, err := podFormat.Encode(pods[veth]); {
		case err != nil:
			return err
		case len(value) > largestPod:
			skipped = append(skipped, fmt.Errorf("pod %q is not published: %w", pods[veth].Name, ErrTooLarge))
		default:
			put(veth, value)
		}
	}
	value, err := markerFormat.Encode(marker{census})
	if err != nil {
		return err
	}
	put(markerName, value)
	// An address leaves its old pod no later than it comes to a new one.
	var ops []clientv3.Op
	for key := range stale {
		ops = append(ops, clientv3.OpDelete(key))
	}
	if err := s.store.Write(ctx, append(ops, puts...)...); err != nil {
		return fmt.Errorf("publish the node's pods for network policy: %w", err)
	}
	return errors.Join(skipped...)
}

// Withdraw deletes all that a node has published. It names each key, as a worker must.
func (s *Store) Withdraw(ctx context.Context, node subnet.NodeID) error {
	response, err := s.store.Txn(ctx, nil, store.Folder(s.folder(node)).Get(clientv3.WithKeysOnly()))
	if err != nil {
		return err
	}
	var ops []clientv3.Op
	for _, kv := range response.Responses[0].GetResponseRange().Kvs {
		ops = append(ops, clientv3.OpDelete(string(kv.Key)))
	}
	return s.store.Write(ctx, ops...)
}
