package daemon

import (
	"context"
	"sync"
	"time"

	"twill/daemon/internal/endpoints"
	"twill/daemon/internal/routing"
	"twill/svc"
	services "twill/svc/etcd"
)

// serviceLoadPatience is how long a store that answers may take to list the services.
const serviceLoadPatience = 10 * time.Second

func (s *session) newKeeper() *endpoints.Keeper {
	return endpoints.New(endpoints.Config{
		ID: s.state.id, Node: s.config.NodeName, Zone: s.config.Routing.Zone, Paths: s.config.Paths, Log: s.config.Log,
		Push:    func(u svc.Update) { s.router.Push(u) },
		Publish: services.New(s.store).Publish,
		Report:  func(err error) { s.health.set(partEndpoints, err) },
	})
}

// followServices passes the store's services through the keeper of their endpoints to the router.
func (s *session) followServices(ctx context.Context) {
	if s.router.Engine() == routing.Off {
		return
	}
	var wg sync.WaitGroup
	defer wg.Wait()
	wg.Go(func() { s.endpoints.Run(ctx) })
	wg.Go(func() { s.registry.WatchLive(ctx, s.endpoints.SetLive) })
	offline := func() {
		s.endpoints.Recall(s.router.Saved)
		s.router.Offline()
	}
	defer time.AfterFunc(serviceLoadPatience, offline).Stop()
	if s.health.failing(partStore) {
		offline()
	}
	services.New(s.store).Watch(ctx, s.endpoints.Take, func(err error) {
		if err != nil {
			offline()
		}
	})
}
