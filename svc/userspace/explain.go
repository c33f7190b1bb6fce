package userspace

import (
	"twill/internal/diagnose/explain"
	"twill/svc"
)

// Explain tells a diagnosis how the proxy serves a route, if it does.
func Explain(r *svc.Route, _ bool) (explain.Translation, bool) {
	scheduler := svc.WeightedRoundRobin
	if r.Scheduler == svc.RoundRobin {
		scheduler = svc.RoundRobin
	}
	const table = "twill-userspace"
	return explain.Translation{
		Engine:    "userspace",
		Means:     explain.ByProxy,
		Scheduler: scheduler.String(),
		Object:    explain.Object{Name: "table " + table, Command: []string{"nft", "list", "table", "inet", table}},
	}, Proxies(r)
}
