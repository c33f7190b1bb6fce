// Package engines finds the explanation of a service engine by the engine's name.
package engines

import (
	"twill/internal/diagnose/explain"
	"twill/svc"
	"twill/svc/ipvs"
	"twill/svc/nft"
	"twill/svc/userspace"
)

// beyondRules holds the engines that translate some connections by other means than DNAT rules.
var beyondRules = map[string]explain.Engine{"ipvs": ipvs.Explain, "userspace": userspace.Explain}

// Explain says how a node with an engine translates a route's connections, for clients inside the cluster or for
// those outside.
func Explain(engine string, r *svc.Route, inside bool) explain.Translation {
	if ask, ok := beyondRules[engine]; ok {
		if translation, takes := ask(r, inside); takes {
			return translation
		}
	}
	return nft.Explain(r)
}
