package isolation

import (
	"fmt"
	"testing"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/internal/node/pods"
	"twill/svc"
)

func TestOutsideClientsAreJudgedByTheirOwnAddress(t *testing.T) {
	kernelEngines(t, func(t *testing.T, engine string) {
		const hostPort, nodePort = 7000, 30080
		w := newWorld(t, labtest.On(engine, lab.Dual))
		s := spec("x/a")
		s.HostPorts = []pods.HostPort{{Protocol: svc.TCP, Port: hostPort, PodPort: labtest.EchoPort}}
		server := labtest.PodOf(t, w.Nodes[0], s)
		w.Apply(t, svc.Service{Name: "web", Endpoints: labtest.Endpoints(server.Host),
			Ports: []svc.Port{{Protocol: svc.TCP, Port: 80, TargetPort: labtest.EchoPort, NodePort: nodePort}}})
		friend, err := w.AddOutsider("friend", 9)
		labtest.Check(t, err)
		stranger, err := w.AddOutsider("stranger", 10)
		labtest.Check(t, err)
		attempts := func(isolated bool) (all []attempt) {
			for _, from := range []*lab.Host{friend, stranger} {
				for family, addr := range w.Nodes[0].Addrs {
					all = append(all,
						asking(from, lab.At(svc.TCP, addr, hostPort), !isolated || from == friend),
						asking(from, lab.At(svc.TCP, addr, nodePort), !isolated || from == friend),
						// The other node speaks for the client.
						asking(from, lab.At(svc.TCP, w.Nodes[1].Addrs[family], nodePort), !isolated))
				}
			}
			return all
		}
		await(t, attempts(false))
		w.apply(t, np("p", fmt.Sprintf(`ingress: [{from: [{ipBlock: {cidr: %s/32}}, {ipBlock: {cidr: "%s/128"}}]}]`, friend.Addrs[0], friend.Addrs[1])))
		await(t, attempts(true))
	})
}
