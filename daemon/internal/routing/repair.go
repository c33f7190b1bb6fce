package routing

import (
	"maps"
	"time"

	"twill/internal/linux/kernel"
	"twill/internal/node/layout"
	"twill/internal/reconcile/repair"
	"twill/svc/ipvs"
)

const (
	// checkBudget is the part of each tick that may go into reading IPVS back.
	checkBudget = tick / 50
	// resync is how often every element is compared, for what no event has told. That holds up changes for
	// seconds at 30,000 services, so the pause is also at least resyncRest times as long as the last comparison.
	resync     = 5 * time.Minute
	resyncRest = 1000
)

// followFirewall asks for a sync if another program has changed our tables.
func (r *Router) followFirewall() {
	if r.config.Repairs.Holds(repair.Rules) {
		return
	}
	news := r.firewall.TakeNews(r.config.Repairs.Repaired)
	if len(news.Tampered) > 0 || news.Lost {
		r.synced = time.Time{}
	} else if news.Others && !r.synced.IsZero() {
		r.openForwarding()
	}
}

// tend does the engine's work in time, and asks for a sync if the kernel has drifted, or may have.
func (r *Router) tend(now time.Time) {
	if r.synced.IsZero() {
		return
	}
	failed := r.engine.Tend(now) != nil
	if r.config.Repairs.Holds(repair.IPVS) {
		return
	}
	if engine, ok := r.engine.(*ipvs.Engine); ok {
		failed = engine.Check(checkBudget, r.config.Repairs.Repaired) || failed
		r.notices.setNode("journal", engine.Trouble())
	}
	if failed || now.Sub(r.synced) > max(resync, resyncRest*r.syncTook) {
		r.synced = time.Time{}
	}
}

// keepRoutes puts right those that service routing has, after the kernel has told of a change.
func (r *Router) keepRoutes() error {
	if err := r.prepareNode(r.config.Repairs.Repaired); err != nil {
		return err
	}
	if engine, ok := r.engine.(*ipvs.Engine); ok {
		return engine.KeepPolicy(r.config.Repairs.Repaired)
	}
	return nil
}

// Sysctls returns those that a sync sets, and that must stay so.
func (r *Router) Sysctls() map[kernel.Sysctl]int {
	all := map[kernel.Sysctl]int{}
	for _, network := range r.config.Firewall.Networks {
		if all[kernel.BridgeNetfilter(network.Addr().Is4())] = 1; network.Addr().Is4() {
			if all["net/ipv4/conf/"+layout.Bridge+"/route_localnet"] = 1; r.config.NodePortLoopback {
				all[loopbackEverywhere] = 1
			}
		}
	}
	if r.engineName == IPVS {
		maps.Copy(all, ipvs.Sysctls())
	}
	return all
}
