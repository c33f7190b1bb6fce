package isolation

import (
	"fmt"
	"strings"
	"testing"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/svc"
)

// A node checks another's pod if that is a fixed endpoint, or if its node is out of touch. Policy drops such a check.
func TestADeniedHealthCheckTakesNoEndpointOut(t *testing.T) {
	parallel(t)
	labtest.Costly(t)
	w := newTrio(t, labtest.On("nftables", lab.IPv4))
	home, other, client := w.Nodes[0], w.Nodes[1], w.admitted[1]
	w.apply(t, admitB)
	await(t, w.verdicts())
	check, ports := &svc.Check{IntervalSeconds: 1}, []svc.Port{{Protocol: svc.TCP, Port: 80}}
	services := []svc.Service{
		w.Put(t, svc.Service{Name: "fixed", Ports: ports, Check: check, Endpoints: labtest.Endpoints(w.server.Host)}),
		w.Put(t, svc.Service{Name: "selected", Ports: ports, Check: check, Selector: svc.Selector{"pod": "a"}}),
	}
	logs := func(message string) {
		t.Helper()
		for _, s := range services {
			labtest.Eventually(t, func() error {
				if want := fmt.Sprintf(`%s" service=%s`, message, s.Name); !strings.Contains(other.Log(), want) {
					return fmt.Errorf("the log lacks %s", want)
				}
				return nil
			})
		}
	}
	var served []attempt
	for _, s := range services {
		served = append(served, asking(client.Host, lab.At(svc.TCP, s.ClusterIPs[0], 80), true))
	}
	await(t, served)

	labtest.Check(t, home.Stop())
	logs("so only its node is checked")
	labtest.Check(t, volley(served))
	if log := other.Log(); strings.Contains(log, "endpoint taken out") {
		t.Errorf("an endpoint was taken out:\n%s", log)
	}

	labtest.Script(t, home.Host, home, "nft 'add table inet dead; add chain inet dead input { type filter hook prerouting priority -400; policy drop; }'")
	logs("endpoint taken out")
}
