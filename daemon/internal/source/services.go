package source

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"twill/internal/node/state"
	"twill/internal/reconcile/health"
	"twill/internal/reconcile/loop"
	"twill/internal/reconcile/publish"
	"twill/subnet"
	"twill/svc"
	"twill/svc/etcd"
)

// listingPatience is how long a store that answers may take to list the services.
const listingPatience = 10 * time.Second

// A ServiceWatcher is the part of a Store that has the services.
type ServiceWatcher interface {
	WatchServices(context.Context, ServiceSink)
}

// A ServiceSink takes the news of a ServiceWatcher.
type ServiceSink struct {
	Services func(svc.Update, []etcd.Selection)
	// Live hears whose daemons are connected: all of them if full is set, and otherwise those that came or went.
	Live   func(live map[subnet.NodeID]bool, full bool)
	Report func(error)
}

// A SelectionKey names the pods of one node that one service selects.
type SelectionKey struct {
	Service svc.ID
	Node    subnet.NodeID
}

// ServiceInputs is what Services reads.
type ServiceInputs struct {
	Store   ServiceWatcher
	StoreUp *publish.Value[bool]
	// Wanted is false on a node that serves no services, which then watches none.
	Wanted *publish.Value[bool]
	State  *state.Folder
	Node   string
}

// Services publishes the services as they are stored. They are unknown at first, partial while they come from the
// saved file, and complete from the store's first listing on, whether or not the store stays in reach.
type Services struct {
	in  ServiceInputs
	log *slog.Logger
	// part reports the watch, and saved a file that was needed and cannot be read.
	part, saved *health.Part
	task        *loop.Task

	// mu orders the changes to these.
	mu         sync.Mutex
	services   publish.MapVar[svc.ID, *svc.Service]
	selections publish.MapVar[SelectionKey, []svc.Endpoint]
	live       publish.MapVar[subnet.NodeID, struct{}]
	invalid    publish.MapVar[svc.ID, string]
}

// NewServices returns one that has no services until it is run.
func NewServices(env *loop.Env, in ServiceInputs) *Services {
	s := &Services{in: in, log: env.Log, part: env.Health.Warning("catalog"), saved: env.Health.Warning("state")}
	s.task = loop.NewTask(s.part, s.watch, in.Wanted)
	return s
}

// All holds the services. One that cannot be read stays at its last good version.
func (s *Services) All() *publish.Map[svc.ID, *svc.Service] { return &s.services.Map }

// Selections holds the pods that the nodes have published. It is never older than All.
func (s *Services) Selections() *publish.Map[SelectionKey, []svc.Endpoint] { return &s.selections.Map }

// Live holds the nodes whose daemons are connected.
func (s *Services) Live() *publish.Map[subnet.NodeID, struct{}] { return &s.live.Map }

// Invalid says, of each service that cannot be read, why that is.
func (s *Services) Invalid() *publish.Map[svc.ID, string] { return &s.invalid.Map }

// Run works until the context ends.
func (s *Services) Run(ctx context.Context) error { return s.task.Run(ctx) }

func (s *Services) watch(ctx context.Context) error {
	wanted, known := s.in.Wanted.Get()
	if !known {
		return loop.ErrWaiting // What was last known stays published while the node has no plan.
	}
	if !wanted {
		s.forget()
		return loop.ErrWaiting
	}
	defer time.AfterFunc(listingPatience, s.useSaved).Stop()
	if IsDown(s.in.StoreUp) {
		s.useSaved()
	}
	s.in.Store.WatchServices(ctx, ServiceSink{Services: s.take, Live: s.takeLive, Report: func(err error) {
		s.part.Set(err)
		if err != nil {
			s.useSaved()
		}
	}})
	return nil
}

func (s *Services) forget() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.saved.Reset()
	s.services.Replace(nil, publish.Unknown)
	s.selections.Replace(nil, publish.Unknown)
	s.live.Replace(nil, publish.Unknown)
	s.invalid.Replace(nil, publish.Unknown)
}

// useSaved stands in for a store that has listed nothing. No node counts as live then, so this one checks the
// others' pods for itself.
func (s *Services) useSaved() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.services.Extent() != publish.Unknown {
		return
	}
	services, selections := s.recall()
	s.log.Info("using the saved services until the store answers", "services", len(services))
	if s.live.Extent() == publish.Unknown {
		s.live.Replace(nil, publish.Partial)
	}
	s.selections.Replace(selections, publish.Partial)
	s.services.Replace(services, publish.Partial)
}

// recall takes the saved services apart, into what the store had of each and the pods that were selected.
func (s *Services) recall() (map[svc.ID]*svc.Service, map[SelectionKey][]svc.Endpoint) {
	saved, err := LoadSaved(s.in.State.Paths)
	if err != nil {
		s.saved.Set(fmt.Errorf("the saved services cannot be read: %w; "+
			"until the store answers, the node serves only those that its kernel has", err))
	}
	selections := map[SelectionKey][]svc.Endpoint{}
	for id, service := range saved {
		if !service.Varies() {
			continue
		}
		all := service.Endpoints
		service.Endpoints = nil
		for _, e := range all {
			key := SelectionKey{Service: id}
			if e.Pod != "" && e.Node == s.in.Node {
				key.Node = s.in.State.ID
			} else if e.Failure != "" {
				e.State, e.Failure = svc.Ready, ""
			}
			if e.Pod == "" {
				service.Endpoints = append(service.Endpoints, e)
			} else {
				selections[key] = append(selections[key], e)
			}
		}
	}
	return saved, selections
}

func (s *Services) take(u svc.Update, selections []etcd.Selection) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.takeSelections(selections, u.Full)
	put, invalid := make(map[svc.ID]*svc.Service, len(u.Put)), map[svc.ID]string{}
	readable := u.Deleted
	for _, service := range u.Put {
		// Each is a copy, so that one service does not keep a whole listing alive.
		put[service.ID()] = &service
		readable = append(readable, service.ID())
	}
	for id, err := range u.Invalid {
		invalid[id] = fmt.Sprint("it cannot be read, so its last good version stays in force: ", err)
	}
	if !u.Full {
		s.services.Apply(publish.Change[svc.ID, *svc.Service]{Put: put, Deleted: u.Deleted, Extent: publish.Complete})
		s.invalid.Apply(publish.Change[svc.ID, string]{Put: invalid, Deleted: readable, Extent: publish.Complete})
		return
	}
	if len(invalid) > 0 {
		known := s.services.All()
		if s.services.Extent() == publish.Unknown {
			known, _ = s.recall()
		}
		for id := range invalid {
			if lastGood := known[id]; lastGood != nil {
				put[id] = lastGood
			}
		}
	}
	s.saved.Set(nil)
	s.services.Replace(put, publish.Complete)
	s.invalid.Replace(invalid, publish.Complete)
}

func (s *Services) takeSelections(selections []etcd.Selection, full bool) {
	change := publish.Change[SelectionKey, []svc.Endpoint]{Put: map[SelectionKey][]svc.Endpoint{}, Extent: publish.Complete}
	for _, selection := range selections {
		key := SelectionKey{Service: selection.Service, Node: selection.Node}
		if len(selection.Endpoints) > 0 {
			change.Put[key] = selection.Endpoints
		} else {
			change.Deleted = append(change.Deleted, key)
		}
	}
	if full {
		s.selections.Replace(change.Put, publish.Complete)
	} else {
		s.selections.Apply(change)
	}
}

func (s *Services) takeLive(live map[subnet.NodeID]bool, full bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change := publish.Change[subnet.NodeID, struct{}]{Put: map[subnet.NodeID]struct{}{}, Extent: publish.Complete}
	for id, connected := range live {
		if connected {
			change.Put[id] = struct{}{}
		} else {
			change.Deleted = append(change.Deleted, id)
		}
	}
	if full {
		s.live.Replace(change.Put, publish.Complete)
	} else {
		s.live.Apply(change)
	}
}
