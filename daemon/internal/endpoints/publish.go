package endpoints

import (
	"context"
	"reflect"
	"time"

	"twill/svc/etcd"
)

const publishRetry = time.Second

// publish keeps the store's copy of the node's selections equal to the node's.
func (k *Keeper) publish(ctx context.Context) {
	for retry := (<-chan time.Time)(nil); ; {
		select {
		case <-ctx.Done():
			return
		case <-k.unpublished:
		case <-retry:
		}
		err := k.config.Publish(ctx, k.differences())
		if k.config.Report(err); err != nil {
			retry = time.After(publishRetry)
		}
	}
}

func (k *Keeper) differences() (selections []etcd.Selection) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if !k.loaded {
		return nil
	}
	self := k.config.ID
	for id, s := range k.services {
		if !reflect.DeepEqual(s.own, k.published[id][self]) {
			selections = append(selections, etcd.Selection{Node: self, Service: id, Endpoints: s.own})
		}
	}
	for id, byNode := range k.published {
		if k.services[id] == nil && byNode[self] != nil {
			selections = append(selections, etcd.Selection{Node: self, Service: id})
		}
	}
	return selections
}
