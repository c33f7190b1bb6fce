package etcd

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"twill/internal/control/store"
	"twill/internal/node/statefile"
	"twill/subnet"
)

const (
	// censusPatience is how long a connected node may take to publish its pods.
	censusPatience = 10 * time.Second
	// censusLife is how long the nodes go on publishing for a command that was killed.
	censusLife = time.Minute
)

var censusFormat = statefile.Format[census]{Version: 1}

type census struct {
	Began time.Time `json:"began"`
}

// Census has some nodes' pods published until end is called. While a policy exists they are anyway, and it writes
// nothing. Taken before the first policy is written, it lets that policy admit its clients from the first moment.
func (s *Store) Census(ctx context.Context, nodes []Node) (end func(), err error) {
	policies, err := s.store.Txn(ctx, nil, store.Folder(s.keys.Policies()).Get(clientv3.WithCountOnly()))
	if err != nil || policies.Responses[0].GetResponseRange().Count > 0 {
		return func() {}, err
	}
	client, err := s.store.Client()
	if err != nil {
		return nil, err
	}
	grant, err := client.Grant(ctx, int64(censusLife.Seconds()))
	if err != nil {
		return nil, s.store.Explain(err)
	}
	end = func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
		defer cancel()
		_, _ = client.Revoke(ctx, grant.ID) // Otherwise the key expires by itself.
	}
	if err := s.ask(ctx, grant.ID, nodes); err != nil {
		end()
		return nil, err
	}
	return end, nil
}

func (s *Store) ask(ctx context.Context, grant clientv3.LeaseID, nodes []Node) error {
	value, err := censusFormat.Encode(census{time.Now().UTC()})
	if err != nil {
		return err
	}
	key := s.keys.Censuses() + strconv.FormatInt(int64(grant), 16)
	response, err := s.store.Txn(ctx, nil, clientv3.OpPut(key, string(value), clientv3.WithLease(grant)))
	if err != nil {
		return err
	}
	number, silent := response.Header.Revision, map[string]string{}
	for _, n := range nodes {
		if n.Connected && n.Support == subnet.PolicyOn {
			silent[s.folder(n.ID)+markerName] = n.Name
		}
	}
	if len(silent) == 0 {
		return nil
	}
	waiting, cancel := context.WithTimeout(ctx, censusPatience)
	defer cancel()
	err = s.store.Watch(waiting, store.Folder(s.keys.Pods()), number, func(c store.Change) error {
		for _, kv := range c.Put {
			if _, awaited := silent[string(kv.Key)]; !awaited {
				continue
			}
			// An older marker may be on its way out, with the pods of the last policy.
			if m, err := markerFormat.Decode(kv.Value); err == nil && m.Census >= number {
				delete(silent, string(kv.Key))
			}
		}
		if len(silent) == 0 {
			return io.EOF
		}
		return nil
	})
	switch {
	case len(silent) == 0:
		return nil
	case errors.Is(waiting.Err(), context.DeadlineExceeded) && ctx.Err() == nil:
		return fmt.Errorf("these nodes did not publish their pods within %s: %s; run `twill status` there, and try again",
			censusPatience, strings.Join(slices.Sorted(maps.Values(silent)), ", "))
	}
	return err
}
