package ipvs

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"

	"twill/internal/diagnose/explain"
	"twill/internal/linux/kernel"
	"twill/svc"
)

// Explain tells a diagnosis how IPVS serves a route for a kind of client, if it does.
func Explain(r *svc.Route, inside bool) (explain.Translation, bool) {
	flag := map[svc.Protocol]string{svc.TCP: "-t", svc.UDP: "-u", svc.SCTP: "--sctp-service"}[r.Frontend.Protocol]
	table := strconv.Itoa(deliverTable)
	return explain.Translation{
		Engine:    "ipvs",
		Means:     explain.ByBalancer,
		Scheduler: cmp.Or(r.Scheduler, svc.WeightedRoundRobin).String(),
		Object: explain.Object{
			Name:    "virtual server " + r.Frontend.String(),
			Command: []string{"ipvsadm", "-Ln", flag, r.Frontend.Addr.String()},
		},
		Balancer: &explain.Balancer{
			Name: "IPVS",
			Delivery: explain.Object{
				Name:    "policy rule for table " + table,
				Command: []string{"ip", "rule", "show", "table", table},
			},
			Connection: explain.Object{Name: "IPVS connection", Command: []string{"ipvsadm", "-Lnc"}},
			Check:      func() (string, error) { return checkServer(r) },
		},
	}, Takes(r, inside)
}

func checkServer(r *svc.Route) (scheduler string, _ error) {
	scheduler, targets, err := Read(r.Frontend)
	if err != nil {
		return "", err
	}
	if conntrack, _ := kernel.Sysctl("net/ipv4/vs/conntrack").Get(); conntrack == 0 {
		return "", fmt.Errorf("net.ipv4.vs.conntrack is %d, so nothing is masqueraded", conntrack)
	}
	if !slices.Equal(targets, r.Targets) {
		return "", fmt.Errorf("it has %v, and should have %v", targets, r.Targets)
	}
	return scheduler, nil
}
