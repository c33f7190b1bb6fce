package etcd

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/netip"
	"slices"
	"strings"

	clientv3 "go.etcd.io/etcd/client/v3"

	"twill/internal/control/store"
	"twill/internal/ipmath"
	"twill/internal/node/statefile"
	"twill/subnet"
	"twill/svc"
)

var selectionFormat = statefile.Format[Selection]{Version: 1}

// A Selection is the pods of one node that a service's selector picks.
type Selection struct {
	Node    subnet.NodeID `json:"-"`
	Service svc.ID        `json:"-"`
	// Endpoints is empty for a selection that has ended.
	Endpoints []svc.Endpoint `json:"endpoints"`
}

// decodeSelection returns a selection without endpoints for a value that is missing or unusable.
func (c *Catalog) decodeSelection(key string, value []byte) (Selection, error) {
	s, err := selectionFormat.Decode(value)
	if err == nil {
		probe := svc.Service{Name: "any", Ports: []svc.Port{{Port: 1}}, Endpoints: s.Endpoints}
		err = probe.Validate()
	}
	if err != nil {
		s.Endpoints = nil
	}
	node, service, _ := strings.Cut(strings.TrimPrefix(key, c.store.Keys.Selected()), "/")
	s.Node, s.Service = subnet.NodeID(node), svc.ID(service)
	return s, err
}

// split takes the selections out of a change, and leaves the services.
func (c *Catalog) split(change store.Change) (services store.Change, selections []Selection) {
	keys := c.store.Keys
	services.Full = change.Full
	for _, kv := range change.Put {
		if key := string(kv.Key); strings.HasPrefix(key, keys.Services()) {
			services.Put = append(services.Put, kv)
		} else if strings.HasPrefix(key, keys.Selected()) {
			s, _ := c.decodeSelection(key, kv.Value) // Its node will write it anew.
			selections = append(selections, s)
		}
	}
	for _, key := range change.Deleted {
		if strings.HasPrefix(key, keys.Services()) {
			services.Deleted = append(services.Deleted, key)
		} else if strings.HasPrefix(key, keys.Selected()) {
			s, _ := c.decodeSelection(key, nil)
			selections = append(selections, s)
		}
	}
	return services, selections
}

// Selections returns what every node has published.
func (c *Catalog) Selections(ctx context.Context) ([]Selection, error) {
	kvs, _, err := c.store.List(ctx, store.Folder(c.store.Keys.Selected()))
	_, selections := c.split(store.Change{Put: kvs})
	return selections, err
}

// AwaitSelections waits until some node has published a pod for each of some services. It returns those
// that have none when the context ends, and nothing if the store could not be read.
func (c *Catalog) AwaitSelections(ctx context.Context, ids []svc.ID) []svc.ID {
	if len(ids) == 0 {
		return nil
	}
	span := store.Folder(c.store.Keys.Selected())
	kvs, revision, err := c.store.List(ctx, span, clientv3.WithKeysOnly())
	if err != nil {
		return nil
	}
	waiting := map[svc.ID]bool{}
	for _, id := range ids {
		waiting[id] = true
	}
	see := func(change store.Change) error {
		for _, kv := range change.Put {
			_, id, _ := strings.Cut(strings.TrimPrefix(string(kv.Key), span.From), "/")
			delete(waiting, svc.ID(id))
		}
		if len(waiting) == 0 {
			return io.EOF
		}
		return nil
	}
	if see(store.Change{Put: kvs}) == nil {
		_ = c.store.Watch(ctx, span, revision, see) // It ends with the last service, or with the context.
	}
	return slices.Sorted(maps.Keys(waiting))
}

// Publish stores selections, and deletes those without endpoints.
func (c *Catalog) Publish(ctx context.Context, selections []Selection) error {
	var ops []clientv3.Op
	for _, s := range selections {
		key := c.store.Keys.Selected() + string(s.Node) + "/" + string(s.Service)
		value, err := selectionFormat.Encode(s)
		if err != nil {
			return err
		}
		if len(s.Endpoints) == 0 {
			ops = append(ops, clientv3.OpDelete(key))
		} else {
			ops = append(ops, clientv3.OpPut(key, string(value)))
		}
	}
	return c.store.Write(ctx, ops...)
}

// Withdraw deletes all that a node has published.
func (c *Catalog) Withdraw(ctx context.Context, node subnet.NodeID) error {
	return c.store.Write(ctx, clientv3.OpDelete(c.store.Keys.Selected()+string(node)+"/", clientv3.WithPrefix()))
}

// Permit judges a write to a key of selections by a node that may publish only its own pods. A nil
// value is a deletion.
func (c *Catalog) Permit(node subnet.NodeID, subnets []netip.Prefix, key string, value []byte) error {
	s, err := c.decodeSelection(key, value)
	switch {
	case s.Node != node:
		return fmt.Errorf("the key %q is not its own", key)
	case value == nil:
		return nil
	}
	for _, e := range s.Endpoints {
		if !ipmath.Within(subnets, e.Addr) {
			err = errors.Join(err, fmt.Errorf("the endpoint %s is not in its subnet", e.Addr))
		}
	}
	return err
}
