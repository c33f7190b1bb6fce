package etcd

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"twill/internal/control/store"
	"twill/subnet"
)

// Permit judges a transaction of a node that may write only its own lease. writes holds each key's
// new value, or nil for one that is deleted. The judgement holds while the conditions do.
func (r *Registry) Permit(ctx context.Context, id subnet.NodeID, name string, writes map[string][]byte) ([]clientv3.Cmp, error) {
	keys := r.store.Keys
	response, err := r.store.Txn(ctx, nil, clientv3.OpGet(keys.Config()), store.Folder(keys.Owners()).Get())
	if err != nil {
		return nil, err
	}
	p := permit{keys: keys, id: id, writes: writes, owners: map[string]subnet.NodeID{}}
	for _, kv := range response.Responses[1].GetResponseRange().Kvs {
		o, _ := ownerFormat.Decode(kv.Value) // What cannot be read is no one's to take.
		p.owners[string(kv.Key)] = o.ID
	}
	if record := writes[keys.Nodes()+string(id)]; record != nil {
		if err := p.checkRecord(record, name, response.Responses[0].GetResponseRange().Kvs); err != nil {
			return nil, err
		}
	}
	unchanged := func(key string) clientv3.Cmp {
		return clientv3.Compare(clientv3.ModRevision(key), "<", response.Header.Revision+1)
	}
	conditions := []clientv3.Cmp{unchanged(keys.Nodes() + string(id))}
	for key, value := range writes {
		ownerKey, err := p.checkKey(key, value)
		if err != nil {
			return nil, err
		}
		if ownerKey != "" {
			conditions = append(conditions, unchanged(ownerKey))
		}
	}
	return conditions, nil
}

// A permit is one transaction being judged.
type permit struct {
	keys   store.Keys
	id     subnet.NodeID
	writes map[string][]byte
	// owners holds the id in each owner key of the store.
	owners map[string]subnet.NodeID
	// implied holds the owner and lease keys, with their values, that go with the record being written.
	implied map[string][]byte
}

// checkRecord wants one subnet of each family, each claimed in the same transaction, and all others given up.
func (p *permit) checkRecord(record []byte, name string, config []*mvccpb.KeyValue) error {
	l, err := decodeRecord(string(p.id), record)
	if err != nil {
		return err
	}
	if l.Node != name {
		return fmt.Errorf("its record names it %q", l.Node)
	}
	if len(config) == 0 {
		return store.ErrNoConfig
	}
	network, err := subnet.ParseConfig(config[0].Value)
	if err != nil {
		return err
	}
	p.implied = map[string][]byte{}
	for _, s := range l.Subnets() {
		key := p.keys.Owners() + subnetName(s)
		if r, ok := network.Range(subnet.FamilyOf(s.Addr())); !ok || !r.Holds(s) || p.writes[key] == nil {
			return fmt.Errorf("%s is not a subnet of the network that it claims", s)
		}
		p.implied[key], _ = ownerFormat.Encode(owner{p.id})
	}
	if leaseName, ok := flannelName(l); ok {
		p.implied[p.keys.Leases()+leaseName], _ = encodeFlannel(l)
	}
	for key, holder := range p.owners {
		if _, written := p.writes[key]; holder == p.id && !written {
			return errors.New("it would hold a second subnet")
		}
	}
	return nil
}

// checkKey returns the owner key on which the right to a key rests, if there is one.
func (p *permit) checkKey(key string, value []byte) (ownerKey string, err error) {
	if slices.Contains([]string{p.keys.Nodes() + string(p.id), p.keys.Live() + string(p.id)}, key) {
		return "", nil
	}
	if name, isLease := strings.CutPrefix(key, p.keys.Leases()); isLease {
		first, _, _ := strings.Cut(name, "&")
		ownerKey = p.keys.Owners() + first
	} else if strings.HasPrefix(key, p.keys.Owners()) {
		ownerKey = key
	}
	holder, owned := p.owners[ownerKey]
	if ownerKey == "" || owned && holder != p.id || value != nil && (len(value) == 0 || !bytes.Equal(value, p.implied[key])) {
		return "", fmt.Errorf("the key %q is not its own", key)
	}
	return ownerKey, nil
}
