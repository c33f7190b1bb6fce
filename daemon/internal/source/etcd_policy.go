package source

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"twill/internal/node/layout"
	"twill/internal/policy"
	"twill/internal/policy/document"
	"twill/internal/policy/etcd"
	"twill/internal/reconcile/publish"
	"twill/subnet"
)

// etcdPolicy is what an Etcd knows of network policy, beyond what every store does.
type etcdPolicy struct {
	store *etcd.Store
	// documents holds the policies as they are saved, from the first listing on. JSON takes a fifth of a Document's memory.
	documents publish.MapVar[policy.ID, json.RawMessage]
	demand    publish.Var[demand]
	support   support
}

// A demand says whether the node is to publish its pods, and the number of the newest census that asks for them.
type demand struct {
	pods   bool
	census int64
}

// WatchPolicies implements PolicyWatcher.
func (e *Etcd) WatchPolicies(ctx context.Context, to *policy.Policies, report func(error)) {
	problems := map[policy.ID]error{}
	e.policy.store.WatchPolicies(ctx, func(u etcd.Update, census int64) {
		if u.Full {
			clear(problems)
		}
		for _, id := range u.Deleted {
			delete(problems, id)
		}
		policies := make(map[policy.ID]*policy.Policy, len(u.Put))
		documents := make(map[policy.ID]json.RawMessage, len(u.Put))
		e.keepLastGood(u)
		for id, d := range u.Put {
			p, mistakes := d.Policy()
			policies[id] = p
			documents[id], _ = json.Marshal(d) // It has been read from JSON.
			delete(problems, id)
			if len(mistakes) > 0 {
				problems[id] = fmt.Errorf("policy %q has a mistake, and fails closed: %w; apply it again", id, mistakes[0])
			}
		}
		for id, err := range u.Unreadable {
			problems[id] = fmt.Errorf("policy %q cannot be read, so only its last good version, if any, is in force: %w", id, err)
		}
		if u.Full {
			e.policy.documents.Replace(documents, publish.Complete)
			to.Replace(policies, publish.Complete)
		} else {
			e.policy.documents.Apply(publish.Change[policy.ID, json.RawMessage]{Put: documents, Deleted: u.Deleted, Extent: publish.Complete})
			to.Apply(publish.Change[policy.ID, *policy.Policy]{Put: policies, Deleted: u.Deleted, Extent: publish.Complete})
		}
		e.policy.demand.Set(demand{pods: to.Len()+len(problems) > 0 || census != 0, census: census})
		report(errors.Join(slices.SortedFunc(maps.Values(problems), func(a, b error) int {
			return strings.Compare(a.Error(), b.Error())
		})...))
	}, func(err error) {
		if err != nil {
			report(err)
		}
	})
}

// keepLastGood adds to a listing the last good version of each policy that cannot be read.
func (e *Etcd) keepLastGood(u etcd.Update) {
	if !u.Full || len(u.Unreadable) == 0 {
		return
	}
	var saved map[policy.ID]document.Document
	if e.policy.documents.Extent() == publish.Unknown {
		saved, _ = loadPolicies(layout.Paths{StateDir: e.config.StateDir}) // A damaged file has no good version.
	}
	for id := range u.Unreadable {
		d, ok := saved[id]
		if text, known := e.policy.documents.Get(id); ok || known && json.Unmarshal(text, &d) == nil {
			u.Put[id] = d
		}
	}
}

// WatchInventory implements PolicyWatcher.
func (e *Etcd) WatchInventory(ctx context.Context, to *policy.Inventory, report func(error)) {
	e.policy.store.WatchInventory(ctx, to, report)
}

// support is what the node's record is to say of network policy.
type support struct {
	mu    sync.Mutex
	value subnet.PolicySupport
	// outdate ends the context that get last returned.
	outdate context.CancelFunc
}

// get returns it, with a context that ends when it changes.
func (s *support) get() (subnet.PolicySupport, context.Context) {
	s.mu.Lock()
	defer s.mu.Unlock()
	outdated, outdate := context.WithCancel(context.Background())
	s.outdate = outdate
	return s.value, outdated
}

// follow takes a node to be able to enforce until it is known not to be, since that is known only once it has a lease.
func (s *support) follow(wanted, enforces *publish.Value[bool]) {
	able := true
	update := func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if can, known := enforces.Get(); known {
			able = can
		}
		value := subnet.PolicyOff
		if wanted.Last() && able {
			value = subnet.PolicyOn
		}
		if value != s.value && s.outdate != nil {
			s.outdate()
		}
		s.value = value
	}
	wanted.Notify(update)
	enforces.Notify(update)
	update()
}
