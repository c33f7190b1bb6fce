package e2e

import (
	"errors"
	"fmt"
	"net/netip"
	"testing"

	"github.com/miekg/dns"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/internal/node/podrun"
	"twill/internal/node/pods"
	"twill/svc"
)

func TestNoFrontendTakesAPortOfTwills(t *testing.T) {
	t.Parallel()
	labtest.Engines(t, func(t *testing.T, engine string) {
		t.Parallel()
		b := labtest.New(t, 2, labtest.On(engine, lab.IPv4))
		n := b.Nodes[0]
		near, far := labtest.Pod(t, n, "near"), labtest.Pod(t, b.Nodes[1], "far")
		s := labtest.Web("oops", near.Host)
		s.ExternalIPs, s.Ports[0].Port = []netip.Addr{b.Router.Addrs[0]}, 2379
		s.Ports[1].NodePort = 8472
		s = b.Apply(t, s)
		labtest.Problem(t, n, `service "oops"`, "is needed for")

		// A new connection to the store, the tunnel and the rest of the service all work.
		labtest.Check(t, errors.Join(n.Stop(), n.Start()))
		labtest.Reach(t, far.Host, lab.At(svc.TCP, b.Apply(t, labtest.Web("later", near.Host)).ClusterIPs[0], 80))
		labtest.Reach(t, far.Host, lab.At(svc.TCP, s.ClusterIPs[0], 2379))

		_, err := n.AddPod(labtest.Context(t), podrun.Spec{HostPorts: []pods.HostPort{{Protocol: svc.UDP, Port: 8472, PodPort: 80}}})
		labtest.Refused(t, err, "is needed for the tunnel")
	})
}

func TestAHostPortLeavesOutTwillsDNSServer(t *testing.T) {
	t.Parallel()
	labtest.Engines(t, func(t *testing.T, engine string) {
		t.Parallel()
		b := labtest.New(t, 1, labtest.On(engine, lab.IPv4))
		n := b.Nodes[0]
		gateway, port := labtest.Ready(t, n).DNS.Servers[0], pods.HostPort{Protocol: svc.UDP, Port: 53, PodPort: labtest.EchoPort}
		server := labtest.PodOf(t, n, podrun.Spec{Name: "dns", HostPorts: []pods.HostPort{port}})
		labtest.AwaitServers(t, b.Router, lab.At(svc.UDP, n.Addrs[0], 53), "dns")
		web := b.Apply(t, labtest.Web("web", server.Host))
		labtest.Contains(t, labtest.Query(t, server.Host, gateway, "udp", "web", dns.TypeA).String(), web.ClusterIPs[0].String())

		port.HostIP = gateway
		_, err := n.AddPod(labtest.Context(t), podrun.Spec{HostPorts: []pods.HostPort{port}})
		labtest.Refused(t, err, "is needed for twill's DNS server")
	})
}

func TestAHostPortBesideAServiceWithTheNodesAddress(t *testing.T) {
	t.Parallel()
	labtest.Engines(t, func(t *testing.T, engine string) {
		t.Parallel()
		b := labtest.New(t, 1, labtest.On(engine, lab.IPv4))
		n, ingress := b.Nodes[0], labtest.Web("ingress")
		ingress.ExternalIPs, ingress.Selector = n.Addrs, svc.Selector{"name": "controller"}
		b.Apply(t, ingress)
		labtest.PodOf(t, n, podrun.Spec{Name: "controller", HostPorts: []pods.HostPort{{Port: 80, PodPort: labtest.EchoPort}}})
		labtest.AwaitServers(t, b.Router, lab.At(svc.TCP, n.Addrs[0], 80), "controller")
		labtest.Check(t, n.Await(labtest.Context(t), func(s lab.Status) bool { return len(s.Problems) == 0 }))
		b.Delete(t, "ingress")
		labtest.AwaitServers(t, b.Router, lab.At(svc.TCP, n.Addrs[0], 80), "controller")
	})
}

func TestAServiceNetworkMayNotHoldTheStore(t *testing.T) {
	t.Parallel()
	labtest.NeedEngine(t, "nftables")
	b := labtest.New(t, 1, labtest.On("nftables", lab.IPv4))
	if b.Kube != nil {
		t.Skip("the API server has the service network")
	}
	_, err := b.Nodes[0].Twill("network", "set", "--service-network", "192.0.2.128/25")
	labtest.Contains(t, fmt.Sprint(err), "holds 192.0.2.254, the address of the store")
}
