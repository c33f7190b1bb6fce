package conformance

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/subnet"
	"twill/svc"
)

var clusterIPCases = []testCase{
	{"01 follows its endpoints", both, func(c *trial) {
		s := c.service()
		for _, hosts := range [][]*lab.Host{{c.b1}, {c.b1, c.a2, c.c1}, {c.a2, c.c1}} {
			s.Endpoints = c.endpoints(hosts...)
			c.reaches(c.a1, c.clusterIP(c.apply(s)), hosts...)
		}
	}},
	{"02 each port reaches the endpoints that have it", both, func(c *trial) {
		s := c.service(c.b1, c.c1)
		s.Ports = []svc.Port{{Name: "one", Protocol: c.protocol, Port: 80}, {Name: "two", Protocol: c.protocol, Port: 81}}
		s.Endpoints[0].Ports = []svc.EndpointPort{{Name: "one", Protocol: c.protocol, Port: labtest.EchoPort}}
		s.Endpoints[1].Ports = []svc.EndpointPort{{Name: "two", Protocol: c.protocol, Port: otherPort}}
		c.reaches(c.a1, c.clusterIP(c.apply(s)), c.b1)
		c.reaches(c.a1, c.at(s.ClusterIPs[0], 81), c.c1)
	}},
	{"03 one number serves TCP and UDP", both, func(c *trial) {
		s, other := c.service(c.b1), svc.TCP+svc.UDP-c.protocol
		s.Ports = append(s.Ports, svc.Port{Protocol: other, Port: 80, TargetPort: labtest.EchoPort})
		c.reaches(c.a1, c.clusterIP(c.apply(s)), c.b1)
		c.reaches(c.a1, lab.At(other, s.ClusterIPs[0], 80), c.b1)
		s.Ports = s.Ports[:1]
		c.reaches(c.a1, c.clusterIP(c.apply(s)), c.b1)
		c.refused(c.a1, lab.At(other, s.ClusterIPs[0], 80))
	}},
	{"04 ports and endpoints split over slices", both, func(c *trial) {
		s := c.service()
		c.applyKube(s, "", c.slice(s, "one", labtest.EchoPort, c.b1, ""), c.slice(s, "one", labtest.EchoPort, c.c1, ""), c.slice(s, "two", otherPort, c.b2, ""))
		c.reaches(c.a1, c.clusterIP(s), c.b1, c.c1)
		c.reaches(c.a1, c.at(s.ClusterIPs[0], 81), c.b2)
	}},
	{"05 a named target port differs by endpoint", both, func(c *trial) {
		s := c.service()
		c.applyKube(s, "", c.slice(s, "one", labtest.EchoPort, c.b1, ""), c.slice(s, "one", otherPort, c.c1, ""))
		c.reaches(c.a1, c.clusterIP(s), c.b1, c.c1)
		for range 8 {
			if a := c.ask(c.a1, c.clusterIP(s)); a.Port != map[string]uint16{"b1": labtest.EchoPort, "c1": otherPort}[a.Server] {
				c.Fatalf("%s answered on port %d", a.Server, a.Port)
			}
		}
	}},
	{"06 ports come and go", both, func(c *trial) {
		s := c.apply(c.service(c.b1))
		c.refused(c.a1, c.at(s.ClusterIPs[0], 81))
		s.Ports = []svc.Port{{Protocol: c.protocol, Port: 81, TargetPort: otherPort}}
		c.reaches(c.a1, c.at(c.apply(s).ClusterIPs[0], 81), c.b1)
		c.refused(c.a1, c.clusterIP(s))
	}},
	{"07 every client reaches every endpoint", both, everyClientReachesEveryEndpoint},
	{"08 the endpoint sees the client pod", both, func(c *trial) {
		for _, endpoint := range []*lab.Host{c.b1, c.a2} {
			c.seenAs(c.a1, c.clusterIP(c.apply(c.service(endpoint))), c.a1.Addr(c.family))
		}
	}},
	{"09 a pod reaches itself", both, func(c *trial) {
		s := c.apply(c.service(c.a1))
		c.reaches(c.a1, c.clusterIP(s), c.a1)
		c.reaches(c.a1, c.nodePort(s, c.A), c.a1)
	}},
	{"10 host-network endpoints", both, func(c *trial) {
		s := c.service(c.A, c.B)
		s.Ports[0].TargetPort = hostPort
		c.apply(s)
		for _, client := range []*lab.Host{c.a1, c.A, c.c1, c.C} {
			c.reaches(client, c.clusterIP(s), c.A, c.B)
		}
		c.reaches(c.R, c.nodePort(s, c.A), c.A, c.B)
	}},
	{"11 two services share endpoints", both, func(c *trial) {
		one, two := c.apply(c.service(c.a1, c.b1)), c.apply(c.service(c.a1, c.b1))
		c.delete(one)
		c.reaches(c.a1, c.clusterIP(two), c.a1, c.b1)
	}},
	{"12 deleted and made again", both, func(c *trial) {
		s := c.service(c.b1)
		s.ExternalIPs = []netip.Addr{c.outsideAddr(c.A)}
		c.delete(c.apply(s))
		c.refused(c.a1, c.clusterIP(s))
		c.refused(c.R, c.nodePort(s, c.A))
		c.unanswered(c.a1, c.at(s.ExternalIPs[0], 80))
		c.reaches(c.a1, c.clusterIP(c.apply(s)), c.b1)
		c.reaches(c.R, c.nodePort(s, c.A), c.b1)
	}},
	{"18 no endpoint is refused", both, func(c *trial) {
		s := c.service(c.b1)
		s.Endpoints[0].State = svc.Unready
		for _, s := range []*svc.Service{c.apply(s), c.apply(c.service())} {
			c.refused(c.a1, c.clusterIP(s))
			c.refused(c.A, c.clusterIP(s))
			c.refused(c.R, c.nodePort(s, c.A))
		}
	}},
	{"19 unready endpoints get nothing unless published", both, func(c *trial) {
		s := c.service()
		slices := []string{
			c.slice(s, "one", labtest.EchoPort, c.b1, ""),
			c.slice(s, "one", labtest.EchoPort, c.b2, "ready: false, serving: false"),
			c.slice(s, "one", labtest.EchoPort, c.c1, "ready: false, serving: true, terminating: true"),
		}
		c.applyKube(s, "", slices...)
		c.reaches(c.a1, c.clusterIP(s), c.b1)
		c.applyKube(s, "publishNotReadyAddresses: true,", slices...)
		c.reaches(c.a1, c.clusterIP(s), c.b1, c.b2, c.c1)
	}},
	{"20 a headless slice is left out", both, func(c *trial) {
		s := c.service()
		slice := c.slice(s, "one", labtest.EchoPort, c.b1, "")
		c.applyKube(s, "", strings.Replace(slice, "labels: {", `labels: {service.kubernetes.io/headless: "", `, 1))
		c.refused(c.a1, c.clusterIP(s))
		c.applyKube(s, "", slice)
		c.reaches(c.a1, c.clusterIP(s), c.b1)
	}},
	{"36 large requests", both, func(c *trial) {
		for _, endpoint := range []*lab.Host{c.b1, c.a2, c.a1} {
			conn, err := c.dial(c.a1, c.clusterIP(c.apply(c.service(endpoint))), labtest.Patience())
			labtest.Check(c, err)
			_, err = conn.Ask(map[svc.Protocol]int{svc.UDP: 2000, svc.TCP: 50_000}[c.protocol])
			labtest.Check(c, err)
			labtest.Check(c, conn.Close())
		}
	}},
	{"37 each family that a service has, and no other", both, func(c *trial) {
		other := *c
		other.family = c.R.Addrs[map[bool]int{true: 1}[c.family.Is4()]]
		s := c.service()
		s.Endpoints = labtest.Endpoints(c.b1)
		c.reaches(c.a1, c.clusterIP(c.apply(s)), c.b1)
		c.refused(c.R, other.nodePort(s, c.A))
		s.ClusterIPs = append(s.ClusterIPs, other.service().ClusterIPs[0])
		for _, addr := range c.apply(s).ClusterIPs {
			c.reaches(c.a1, c.at(addr, 80), c.b1)
		}
		c.reaches(c.R, other.nodePort(s, c.A), c.b1)
	}},
}

func everyClientReachesEveryEndpoint(c *trial) {
	s := c.apply(c.service(c.a2, c.b1))
	for _, client := range []*lab.Host{c.a1, c.A, c.a2} {
		for _, to := range []svc.Frontend{c.clusterIP(s), c.nodePort(s, c.A), c.nodePort(s, c.C)} {
			c.reaches(client, to, c.a2, c.b1)
		}
	}
}

// TestSCTP is the rest of case 7. It runs on every engine wherever the kernel has SCTP.
func TestSCTP(t *testing.T) {
	labtest.NeedSCTP(t)
	for _, engine := range []string{"nftables", "ipvs", "userspace"} {
		t.Run(engine, func(t *testing.T) {
			if engine == "ipvs" {
				labtest.NeedEngine(t, engine)
			}
			w := newWorld(t, engine)
			for _, h := range []*lab.Host{w.a2, w.b1} {
				labtest.Check(t, h.Serve(svc.SCTP, labtest.EchoPort))
			}
			w.run(t, []testCase{{"07 every client reaches every endpoint", []svc.Protocol{svc.SCTP}, everyClientReachesEveryEndpoint}})
		})
	}
}

// applyKube gives the API server, or else `twill apply`, a Service with the ports "one" and "two", and its slices.
func (c *trial) applyKube(s *svc.Service, spec string, slices ...string) {
	c.Helper()
	protocol := strings.ToUpper(c.protocol.String())
	service := fmt.Sprintf(`{apiVersion: v1, kind: Service, metadata: {name: %s}, spec: {%s clusterIP: %q, ports: [
  {name: one, port: 80, protocol: %s, targetPort: named}, {name: two, port: 81, protocol: %[4]s}]}}`, s.Name, spec, s.ClusterIPs[0], protocol)
	defer c.Settle(c)
	if c.Kube != nil {
		var named []string
		for i, slice := range slices {
			if strings.Contains(spec, "publishNotReadyAddresses") {
				slice = strings.Replace(slice, "ready: false", "ready: true", 1) // The controller's part.
			}
			named = append(named, strings.Replace(slice, "name: any", fmt.Sprintf("namespace: default, name: %s-%d", s.Name, i), 1))
		}
		c.Kube.ApplyService(c, s.Name, strings.Replace(service, "metadata: {", "metadata: {namespace: default, ", 1), named...)
		return
	}
	apply := c.Nodes[0].Command("apply", "-f", "-")
	apply.Stdin = strings.NewReader(strings.Join(append(slices, service), "\n---\n"))
	_, err := c.A.Run(apply)
	labtest.Check(c, err)
}

func (c *trial) slice(s *svc.Service, port string, number int, h *lab.Host, conditions string) string {
	return fmt.Sprintf(`{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, metadata: {name: any, labels: {kubernetes.io/service-name: %s}},
  addressType: %s, ports: [{name: %s, port: %d, protocol: %s}], endpoints: [{addresses: [%q], conditions: {%s}}]}`,
		s.Name, subnet.FamilyOf(c.family), port, number, strings.ToUpper(c.protocol.String()), h.Addr(c.family), conditions)
}
