package api

import (
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"twill/daemon/internal/enforcer"
	"twill/daemon/internal/frontends"
	"twill/daemon/internal/lease"
	"twill/daemon/internal/links"
	"twill/daemon/internal/notices"
	"twill/daemon/internal/podstore"
	"twill/daemon/internal/routing"
	"twill/internal/reconcile/loop"
	"twill/internal/reconcile/loop/looptest"
	"twill/internal/reconcile/publish"
	"twill/svc"
)

func TestStatus(t *testing.T) {
	looptest.Run(t, "it does not wait for a Sync that is stuck", func(t *testing.T, env *loop.Env) {
		var invalid publish.MapVar[svc.ID, string]
		invalid.Replace(map[svc.ID]string{"web": "odd"}, publish.Complete)
		lister := looptest.Start(t, notices.New(env, notices.Inputs{
			Frontends:   frontends.NewTable(),
			Shortfalls:  new(publish.Map[svc.Frontend, routing.Shortfall]),
			Invalid:     &invalid.Map,
			ClosedPorts: &invalid.Map,
			Warn:        func(svc.ID, string) { <-t.Context().Done() },
		}))
		s := &Server{env: env, in: Inputs{
			Notices:     lister,
			Enforcement: new(publish.Value[enforcer.State]),
			Pods:        podstore.New(env, nil, links.New(env)),
			Node:        new(publish.Value[lease.Node]),
		}}
		reply, start := httptest.NewRecorder(), time.Now()
		s.serveStatus(reply, httptest.NewRequest(http.MethodGet, "/", nil))
		looptest.Want(t, "code", reply.Code, http.StatusOK)
		looptest.Want(t, "answered within a second", time.Since(start) <= time.Second, true)
	})
}
