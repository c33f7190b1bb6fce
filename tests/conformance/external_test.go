package conformance

import (
	"errors"
	"fmt"
	"net/http"
	"net/netip"

	"twill/internal/ipmath"
	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/internal/linux/kernel"
	"twill/svc"
)

var externalCases = []testCase{
	{"13 a node port answers on every node", both, func(c *trial) {
		s := c.apply(c.service(c.b1))
		for _, node := range []*lab.Host{c.A, c.B, c.C} {
			c.reaches(c.R, c.nodePort(s, node), c.b1)
			if got := c.ask(c.R, c.nodePort(s, node)).Client; got == c.R.Addr(c.family) {
				c.Fatalf("through %s the client is not masqueraded", node.Name)
			}
		}
	}},
	{"14 a node port comes and goes with the type", both, func(c *trial) {
		s := c.service(c.b1)
		nodePort := c.nodePort(c.apply(s), c.A)
		c.reaches(c.R, nodePort, c.b1)
		c.applyKube(s, "type: ClusterIP,", c.slice(s, "one", labtest.EchoPort, c.b1, ""))
		c.refused(c.R, nodePort)
		c.reaches(c.a1, c.clusterIP(s), c.b1)
	}},
	{"15 an external IP that no node holds", both, func(c *trial) {
		s := c.service(c.b1)
		s.ExternalIPs = []netip.Addr{c.outsideAddr(c.C)}
		c.apply(s)
		for _, client := range []*lab.Host{c.a1, c.A, c.b1, c.R} {
			c.reaches(client, c.at(s.ExternalIPs[0], 80), c.b1)
		}
	}},
	{"16 a load balancer follows its ports", both, func(c *trial) {
		s := c.service(c.b1)
		s.LoadBalancerIPs = []netip.Addr{c.outsideAddr(c.A)}
		old := c.nodePort(s, c.A)
		c.reaches(c.R, c.at(c.apply(s).LoadBalancerIPs[0], 80), c.b1)
		s.Ports[0].Port, s.Ports[0].NodePort = 81, c.uniquePort()
		c.reaches(c.R, c.at(c.apply(s).LoadBalancerIPs[0], 81), c.b1)
		c.reaches(c.R, c.nodePort(s, c.A), c.b1)
		c.unanswered(c.R, c.at(s.LoadBalancerIPs[0], 80))
		c.refused(c.R, old)
		s.Ports[0].NodePort = 0
		c.reaches(c.R, c.at(c.apply(s).LoadBalancerIPs[0], 81), c.b1)
	}},
	{"17 source ranges", both, func(c *trial) {
		s := c.service(c.b1)
		s.LoadBalancerIPs = []netip.Addr{c.outsideAddr(c.A)}
		balancer := c.at(s.LoadBalancerIPs[0], 80)
		s.SourceRanges = []netip.Prefix{netip.PrefixFrom(c.R.Addr(c.family), c.family.BitLen()-2)}
		c.apply(s)
		c.reaches(c.R, balancer, c.b1)
		c.dropped(c.a1, balancer)
		c.dropped(c.A, balancer)
		c.reaches(c.a1, c.clusterIP(s), c.b1)
		s.SourceRanges = []netip.Prefix{ipmath.Host(c.a1.Addr(c.family))}
		c.apply(s)
		c.reaches(c.a1, balancer, c.b1)
		c.dropped(c.R, balancer)
		c.reaches(c.R, c.nodePort(s, c.A), c.b1)
	}},
	{"27 the health-check port", tcpOnly, func(c *trial) {
		s := c.service(c.b1, c.b2)
		s.ExternalPolicy, s.HealthCheckNodePort = svc.Local, c.uniquePort()
		port := s.HealthCheckNodePort
		c.apply(s)
		body := c.get(c.R, c.B.Addr(c.family), port, "/any", http.StatusOK)
		labtest.Contains(c, body, fmt.Sprintf(`{"service":{"namespace":%q,"name":%q},"localEndpoints":2,"serviceProxyHealthy":true}`, map[bool]string{true: "default"}[c.Kube != nil], s.Name))
		labtest.Contains(c, body, "X-Load-Balancing-Endpoint-Weight: 2\r", "Content-Type: application/json\r", "nosniff")
		c.get(c.R, c.A.Addr(c.family), port, "/", http.StatusServiceUnavailable)
		s.ExternalPolicy, s.HealthCheckNodePort = svc.Cluster, 0
		c.apply(s)
		c.refused(c.R, c.at(c.B.Addr(c.family), port))
		s.ExternalPolicy, s.HealthCheckNodePort = svc.Local, port
		c.apply(s)
		c.get(c.R, c.B.Addr(c.family), port, "/", http.StatusOK)
	}},
	{"28 terminating endpoints fail the check and still serve", tcpOnly, func(c *trial) {
		s := c.service(c.b1, c.c1)
		s.ExternalPolicy, s.HealthCheckNodePort, s.Endpoints[0].State = svc.Local, c.uniquePort(), svc.Terminating
		c.apply(s)
		c.get(c.R, c.B.Addr(c.family), s.HealthCheckNodePort, "/", http.StatusServiceUnavailable)
		c.reaches(c.R, c.nodePort(s, c.B), c.b1)
	}},
	{"40 kube-proxy's ports and conntrack timeouts", tcpOnly, func(c *trial) {
		body := c.get(c.R, c.A.Addr(c.family), proxyHealthPort, "/healthz", http.StatusOK)
		labtest.Contains(c, body, `"lastUpdated":"2`, `"healthy":true`)
		body = c.get(c.A, netip.MustParseAddr("127.0.0.1"), proxyModePort, "/proxyMode", http.StatusOK)
		labtest.Contains(c, body, c.engine)
		for setting, least := range map[kernel.Sysctl]int{"close_wait": 3600, "established": 86400} {
			labtest.Check(c, c.A.Do(func() error {
				got, err := ("net/netfilter/nf_conntrack_tcp_timeout_" + setting).Get()
				if got < least {
					return errors.Join(fmt.Errorf("%s lasts %d s, want %d", setting, got, least), err)
				}
				return nil
			}))
		}
	}},
	{"an oversized datagram is told the MTU", udpOnly, func(c *trial) {
		s := c.service(c.b1)
		s.LoadBalancerIPs = []netip.Addr{c.outsideAddr(c.A)}
		c.apply(s)
		// The node's address is left alone, as the router would remember the MTU for other cases.
		conn, err := c.dial(c.R, c.at(s.LoadBalancerIPs[0], 80), labtest.Glance())
		labtest.Check(c, err)
		defer conn.Close()
		labtest.Eventually(c, func() error {
			_, err := conn.Ask(1440)
			return err
		})
	}},
}

// get makes an HTTP request that must have a status, and returns the whole answer.
func (c *trial) get(from *lab.Host, addr netip.Addr, port uint16, path string, status int) string {
	c.Helper()
	answer := labtest.Get(c, from, netip.AddrPortFrom(addr, port), path)
	labtest.Contains(c, answer, fmt.Sprint("HTTP/1.0 ", status))
	return answer
}
