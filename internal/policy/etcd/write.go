package etcd

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"

	clientv3 "go.etcd.io/etcd/client/v3"

	"twill/internal/control/store"
	"twill/internal/node/statefile"
	"twill/internal/policy"
	"twill/internal/policy/document"
)

// largestValue keeps several documents within one of etcd's transactions.
const largestValue = store.MaxBytes / 4

var (
	// ErrNotFound reports a policy that the store does not have.
	ErrNotFound = errors.New("no such policy; `twill policy list` shows those there are")
	// ErrExists reports one that it has already.
	ErrExists = errors.New("it exists already; replace it with `twill apply`, or delete it first")
)

// Objects is some policies and namespaces.
type Objects struct {
	Policies   []document.Document
	Namespaces []document.Namespace
}

// An Outcome is what a write does to one object.
type Outcome string

// The outcomes.
const (
	Created   Outcome = "created"
	Updated   Outcome = "updated"
	Unchanged Outcome = "unchanged"
)

// A Plan is the writes that would store some objects.
type Plan struct {
	// Policies and Namespaces hold the outcome for each of the objects, in their order.
	Policies, Namespaces []Outcome

	// bare holds the writes of policies that admit nothing.
	ops, bare []clientv3.Op
	revision  int64
}

// Plan compares some objects with what is stored, and changes nothing.
func (s *Store) Plan(ctx context.Context, o Objects) (*Plan, error) {
	kvs, revision, err := s.store.List(ctx, store.Span{From: s.keys.Policies(), To: store.Folder(s.keys.Namespaces()).To})
	if err != nil {
		return nil, err
	}
	stored := map[string][]byte{}
	for _, kv := range kvs {
		stored[string(kv.Key)] = kv.Value
	}
	p := &Plan{revision: revision}
	for _, n := range o.Namespaces {
		outcome, err := planPut(&p.ops, namespaceFormat, stored, s.keys.Namespaces()+n.Name, n)
		if err != nil {
			return nil, fmt.Errorf("namespace %q: %w", n.Name, err)
		}
		p.Namespaces = append(p.Namespaces, outcome)
	}
	for _, d := range o.Policies {
		ops := &p.ops
		if spec := d.NetworkPolicy; spec != nil && len(spec.Ingress)+len(spec.Egress) == 0 {
			ops = &p.bare
		}
		outcome, err := planPut(ops, policyFormat, stored, s.policyKey(d.ID()), d)
		if err != nil {
			return nil, fmt.Errorf("policy %q: %w", d.ID(), err)
		}
		p.Policies = append(p.Policies, outcome)
	}
	return p, nil
}

func planPut[T any](ops *[]clientv3.Op, format statefile.Format[T], stored map[string][]byte, key string, object T) (Outcome, error) {
	value, err := format.Encode(object)
	old, exists := stored[key]
	if _, failure := format.Decode(old); errors.Is(failure, statefile.ErrNewer) {
		return "", failure
	}
	switch {
	case err != nil:
		return "", err
	case bytes.Equal(old, value):
		return Unchanged, nil
	case len(value) > largestValue:
		return "", fmt.Errorf("it takes %d KiB, and %d is the most; split it", len(value)>>10, largestValue>>10)
	}
	*ops = append(*ops, clientv3.OpPut(key, string(value)))
	if exists {
		return Updated, nil
	}
	return Created, nil
}

// Write carries out a plan, in one transaction if it fits. If it does not, the policies that only isolate come last,
// after those that admit clients to the same pods.
func (s *Store) Write(ctx context.Context, p *Plan) error {
	return s.store.Write(ctx, slices.Concat(p.ops, p.bare)...)
}

// Create carries out a plan for one new policy, unless someone else has made it since.
func (s *Store) Create(ctx context.Context, p *Plan, id policy.ID) error {
	untouched := []clientv3.Cmp{store.Key(s.policyKey(id)).Untouched(p.revision)}
	err := s.store.Swap(ctx, untouched, slices.Concat(p.ops, p.bare)...)
	if errors.Is(err, store.ErrRaced) {
		return fmt.Errorf("policy %q: %w", id, ErrExists)
	}
	return err
}

// Delete removes policies, or none if one does not exist.
func (s *Store) Delete(ctx context.Context, ids ...policy.ID) error {
	var ops []clientv3.Op
	for i, id := range ids {
		kvs, _, err := s.store.List(ctx, store.Key(s.policyKey(id)), clientv3.WithKeysOnly())
		switch {
		case err != nil:
			return err
		case len(kvs) == 0:
			return fmt.Errorf("policy %q: %w", id, ErrNotFound)
		case !slices.Contains(ids[:i], id):
			ops = append(ops, clientv3.OpDelete(s.policyKey(id)))
		}
	}
	return s.store.Write(ctx, ops...)
}
