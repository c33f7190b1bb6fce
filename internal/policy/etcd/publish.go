package etcd

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	clientv3 "go.etcd.io/etcd/client/v3"

	"twill/internal/control/store"
	"twill/internal/node/statefile"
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

func (s *Store) folder(node subnet.NodeID) string { return s.keys.Pods() + string(node) + "/" }

// WatchPublished calls changed whenever what a node has published may have changed, until the context ends.
func (s *Store) WatchPublished(ctx context.Context, node subnet.NodeID, changed func()) {
	// The watch of the policies reports the same failures.
	s.store.Mirror(ctx, store.Folder(s.folder(node)), func(store.Change) { changed() }, func(error) {})
}

// Publish writes the difference between a node's pods, by their veths' names, and what it has published. The marker
// comes last, and answers a census.
func (s *Store) Publish(ctx context.Context, node subnet.NodeID, pods map[string]Pod, census int64) error {
	kvs, _, err := s.store.List(ctx, store.Folder(s.folder(node)))
	if err != nil {
		return err
	}
	stale := map[string][]byte{}
	for _, kv := range kvs {
		stale[string(kv.Key)] = kv.Value
	}
	var (
		puts    []clientv3.Op
		skipped []error
	)
	put := func(name string, value []byte) {
		key := s.folder(node) + name
		if !bytes.Equal(stale[key], value) {
			puts = append(puts, clientv3.OpPut(key, string(value)))
		}
		delete(stale, key)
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
