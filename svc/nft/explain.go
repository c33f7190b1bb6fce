package nft

import (
	"twill/internal/diagnose/explain"
	"twill/svc"
)

// Explain tells a diagnosis how DNAT rules translate a route.
func Explain(r *svc.Route) explain.Translation {
	return explain.Translation{Engine: "nftables", Means: explain.ByRules, Scheduler: scheduler(r).String()}
}
