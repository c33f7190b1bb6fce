package frontends

import (
	"net/netip"
	"strings"
	"testing"

	"twill/internal/reconcile/loop/looptest"
	"twill/internal/reconcile/publish"
	"twill/svc"
)

var web = svc.Frontend{Addr: netip.MustParseAddrPort("10.96.0.1:80"), Protocol: svc.TCP}

func routeTo(owner svc.ID, kind svc.Kind, target string) []*svc.Route {
	targets := []svc.Target{{Addr: netip.MustParseAddrPort(target)}}
	return []*svc.Route{{Frontend: web, Kind: kind, Owner: owner, Targets: targets}}
}

func TestARouteOfTheKernelAgainstAServiceInEitherOrder(t *testing.T) {
	const left = kernelPrefix + "10.96.0.1:80/"
	for name, c := range map[string]struct {
		target      string
		varies      bool
		extent      publish.Extent
		kernelHolds bool
	}{
		"it outranks a saved one that differs":   {"10.1.0.2:80", false, publish.Partial, true},
		"it yields to a saved one that agrees":   {"10.1.0.1:80", false, publish.Partial, false},
		"it yields to one with a selector":       {"10.1.0.2:80", true, publish.Partial, false},
		"it yields to a listed one that differs": {"10.1.0.2:80", false, publish.Complete, false},
	} {
		for _, adoptFirst := range []bool{true, false} {
			table, found := NewTable(), routeTo("", svc.ClusterIP, "10.1.0.1:80")
			if adoptFirst {
				table.Adopt(found)
			}
			claim := Claim{Owner: "web", Routes: routeTo("web", svc.ClusterIP, c.target), Varies: c.varies}
			table.SetServices([]Claim{claim}, c.extent, 1)
			if !adoptFirst {
				table.Adopt(found)
			}
			owner := table.Lookup(web).Owner
			if strings.HasPrefix(string(owner), left) != c.kernelHolds || len(table.Clashes()) > 0 {
				t.Errorf("%s (adopted first: %v): %s has it, with clashes %v", name, adoptFirst, owner, table.Clashes())
			}
		}
	}
}

func TestAHostPortOfTheKernelLastsUntilAllPodsAreKnown(t *testing.T) {
	table := NewTable()
	table.Adopt(routeTo("", svc.HostPort, "10.1.0.1:80"))
	table.SetServices(nil, publish.Complete, 0)
	table.SetPodExtent(publish.Partial)
	looptest.Want(t, "frontends while partial", table.Summary().Frontends, 1)
	table.SetPodExtent(publish.Complete)
	looptest.Want(t, "frontends once complete", table.Summary().Frontends, 0)
}
