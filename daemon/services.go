package daemon

import (
	"context"
	"time"

	"twill/daemon/internal/routing"
)

// serviceLoadPatience is how long a source that answers may take to list the services.
const serviceLoadPatience = 10 * time.Second

// followServices gives the router the source's services or, while there are none, the saved ones.
func (s *session) followServices(ctx context.Context) {
	if s.router.Engine() == routing.Off {
		return
	}
	offline := func() {
		s.feed.offline()
		s.router.Offline()
	}
	defer time.AfterFunc(serviceLoadPatience, offline).Stop()
	if s.health.failing(partStore) {
		offline()
	}
	s.feed.watch(ctx, func(err error) {
		if err != nil {
			offline()
		}
	})
}
