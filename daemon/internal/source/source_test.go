package source

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"testing"
	"time"

	"twill/internal/node/layout"
	"twill/internal/node/state"
	"twill/internal/reconcile/loop"
	"twill/internal/reconcile/loop/looptest"
	"twill/internal/reconcile/publish"
	"twill/subnet"
	"twill/svc"
)

var errAway = subnet.Unreachable(errors.New("away"))

// A fakeStore keeps the callbacks of the last watch, for the test to call.
type fakeStore struct {
	sink    ServiceSink
	leases  func(subnet.Update)
	network func(NetworkNews)
	report  func(error)
}

func (s *fakeStore) WatchServices(ctx context.Context, sink ServiceSink) {
	s.sink = sink
	<-ctx.Done()
}

func (s *fakeStore) WatchLeases(ctx context.Context, apply func(subnet.Update), report func(error)) {
	s.leases, s.report = apply, report
	<-ctx.Done()
}

func (s *fakeStore) WatchNetwork(ctx context.Context, apply func(NetworkNews), report func(error)) {
	s.network, s.report = apply, report
	<-ctx.Done()
}

func (*fakeStore) UseNetwork(subnet.Config) {}
func (*fakeStore) NetworkRemedy() string    { return "by hand" }

func openFolder(t *testing.T) *state.Folder {
	folder, err := state.Lock(layout.Under(t.TempDir()))
	looptest.Want(t, "opening the folder", err, nil)
	t.Cleanup(folder.Close)
	return folder
}

func service(name string) *svc.Service {
	return &svc.Service{
		Name:       name,
		ClusterIPs: []netip.Addr{netip.MustParseAddr("10.96.0.1")},
		Ports:      []svc.Port{{Protocol: svc.TCP, Port: 80}},
	}
}

// startServices runs one on a node that has saved the service "old".
func startServices(t *testing.T, env *loop.Env) (*Services, *fakeStore, *publish.Var[bool]) {
	folder, store, wanted := openFolder(t), new(fakeStore), new(publish.Var[bool])
	looptest.Want(t, "saving", savedFormat.Save(folder.Paths.SavedServices(), savedServices{[]*svc.Service{service("old")}}), nil)
	wanted.Set(true)
	in := ServiceInputs{Store: store, StoreUp: new(publish.Value[bool]), Wanted: &wanted.Value, State: folder}
	return looptest.Start(t, NewServices(env, in)), store, wanted
}

func wantServices(t *testing.T, s *Services, extent publish.Extent, names string) {
	t.Helper()
	looptest.Pass(0)
	looptest.Want(t, "extent", s.All().Extent(), extent)
	looptest.Want(t, "services", fmt.Sprint(slices.Sorted(maps.Keys(s.All().All()))), names)
}

func TestServices(t *testing.T) {
	listing := svc.Update{Full: true, Put: []svc.Service{*service("new")}}
	looptest.Run(t, "they are unknown, then saved, then listed for good", func(t *testing.T, env *loop.Env) {
		s, store, _ := startServices(t, env)
		wantServices(t, s, publish.Unknown, "[]")
		looptest.Pass(listingPatience)
		wantServices(t, s, publish.Partial, "[old]")
		store.sink.Services(listing, nil)
		store.sink.Report(errAway)
		wantServices(t, s, publish.Complete, "[new]")
	})
	looptest.Run(t, "one that cannot be read stays as it was saved", func(t *testing.T, env *loop.Env) {
		s, store, _ := startServices(t, env)
		store.sink.Services(svc.Update{Full: true, Invalid: map[svc.ID]error{"old": errors.New("odd")}}, nil)
		wantServices(t, s, publish.Complete, "[old]")
		looptest.Want(t, "invalid", s.Invalid().Len(), 1)
	})
	looptest.Run(t, "they are forgotten only when they are known to be unwanted", func(t *testing.T, env *loop.Env) {
		s, store, wanted := startServices(t, env)
		store.sink.Services(listing, nil)
		wanted.Withdraw()
		wantServices(t, s, publish.Complete, "[new]")
		wanted.Set(false)
		wantServices(t, s, publish.Unknown, "[]")
	})
	looptest.Run(t, "only complete ones are saved", func(t *testing.T, env *loop.Env) {
		var services publish.MapVar[svc.ID, *svc.Service]
		folder := openFolder(t)
		looptest.Start(t, NewSaver(env, folder, &services.Map))
		for count, extent := range []publish.Extent{publish.Partial, publish.Complete} {
			services.Replace(map[svc.ID]*svc.Service{"web": service("web")}, extent)
			looptest.Pass(time.Second)
			saved, _ := LoadSaved(folder.Paths)
			looptest.Want(t, "saved services", len(saved), count)
		}
	})
}

func TestALeaseThatAListingLacks(t *testing.T) {
	lease := func(id subnet.NodeID, prefix string) []subnet.Lease {
		block := subnet.Block{Subnet: netip.MustParsePrefix(prefix), PublicIP: netip.MustParseAddr("192.0.2.1")}
		return []subnet.Lease{{ID: id, Blocks: []subnet.Block{block}}}
	}
	first := lease("a", "10.1.1.0/24")
	for name, c := range map[string]struct {
		next          subnet.Update
		during, after bool
	}{
		"ends after its grace":       {subnet.Update{}, true, false},
		"stays if it comes back":     {subnet.Update{Put: first}, true, true},
		"ends at once if it clashes": {subnet.Update{Put: lease("b", "10.1.2.0/24")}, false, false},
	} {
		looptest.Run(t, name, func(t *testing.T, env *loop.Env) {
			store := new(fakeStore)
			l := looptest.Start(t, NewLeases(env, store, openFolder(t)))
			store.leases(subnet.Update{Full: true, Put: first})
			store.leases(subnet.Update{Full: true})
			store.leases(c.next)
			looptest.Pass(absenceGrace - 1)
			_, present := l.All().Get(first[0].Key())
			looptest.Want(t, "present during the grace", present, c.during)
			looptest.Pass(1)
			_, present = l.All().Get(first[0].Key())
			looptest.Want(t, "present after it", present, c.after)
		})
	}
}

func TestNetwork(t *testing.T) {
	good := NetworkNews{Text: []byte(`{"Network":"10.1.0.0/16"}`)}
	looptest.Run(t, "a silent store blocks a new node, and an invalid config only warns an old one", func(t *testing.T, env *loop.Env) {
		store := new(fakeStore)
		n := looptest.Start(t, NewNetwork(env, store, openFolder(t)))
		looptest.Pass(Patience)
		looptest.Want(t, "down", IsDown(n.StoreUp()), true)
		looptest.Want(t, "blocked", env.Health.Obstacle() != nil, true)
		store.network(good)
		store.network(NetworkNews{Text: []byte("{")})
		looptest.Want(t, "networks", fmt.Sprint(n.Config().Last().Networks()), "[10.1.0.0/16]")
		looptest.Want(t, "obstacle", env.Health.Obstacle(), nil)
		looptest.Want(t, "problems", len(env.Health.Problems()), 1)
	})
	looptest.Run(t, "the saved config stands in", func(t *testing.T, env *loop.Env) {
		folder, store := openFolder(t), new(fakeStore)
		folder.Update(func(s *state.Saved) { s.Network = good.Text })
		n := looptest.Start(t, NewNetwork(env, store, folder))
		store.report(errAway)
		looptest.Want(t, "networks", fmt.Sprint(n.Config().Last().Networks()), "[10.1.0.0/16]")
	})
	looptest.Run(t, "the end of the wait does not overrule an answer that came with it", func(t *testing.T, env *loop.Env) {
		store := new(fakeStore)
		n := looptest.Start(t, NewNetwork(env, store, openFolder(t)))
		store.network(good)
		n.reportSilence()
		looptest.Want(t, "down", IsDown(n.StoreUp()), false)
	})
}
