package conformance

import (
	"fmt"
	"net/netip"

	"twill/internal/lab"
	"twill/svc"
)

// pinned fails unless 15 requests in a row reach one endpoint, which it returns.
func (c *trial) pinned(from *lab.Host, to svc.Frontend) (server string) {
	c.Helper()
	counts := c.tally(from, to, 15)
	if len(counts) != 1 {
		c.Fatalf("%s to %s: answered by %v, want one endpoint", from.Name, to, counts)
	}
	for server = range counts {
		break
	}
	return server
}

var policyCases = []testCase{
	{"21 affinity", both, func(c *trial) {
		s := c.service(c.a2, c.b1, c.b2, c.c1)
		s.AffinitySeconds = 3600
		c.apply(s)
		first := c.pinned(c.a1, c.clusterIP(s))
		c.pinned(c.A, c.clusterIP(s))
		c.pinned(c.R, c.nodePort(s, c.A))
		if second := c.pinned(c.a1, c.nodePort(s, c.A)); second != first && c.engine == "nftables" {
			c.Fatalf("pinned to %s by cluster IP and to %s by node port", first, second)
		}
	}},
	{"21 affinity ends with its endpoint", both, func(c *trial) {
		s := c.service(c.b1)
		s.AffinitySeconds = 3600
		c.pinned(c.a1, c.clusterIP(c.apply(s)))
		s.Endpoints = c.endpoints(c.b1, c.c1)
		c.reaches(c.a1, c.clusterIP(c.apply(s)), c.b1)
		s.Endpoints[0].State = svc.Terminating
		c.apply(s)
		c.Settle(c) // Clients are forgotten just after the change that Apply waits for.
		c.reaches(c.a1, c.clusterIP(s), c.c1)
	}},
	{"22 affinity off and on", both, func(c *trial) {
		s := c.service(c.b1, c.c1)
		for _, seconds := range []uint32{3600, 0, 60} {
			if s.AffinitySeconds = seconds; seconds == 0 {
				c.reaches(c.a1, c.clusterIP(c.apply(s)), c.b1, c.c1)
			} else {
				c.pinned(c.a1, c.clusterIP(c.apply(s)))
			}
		}
	}},
	{"24 internal Local", both, func(c *trial) {
		onPod, onHost := c.service(c.b1), c.service(c.B)
		onHost.Ports[0].TargetPort = hostPort
		for s, endpoint := range map[*svc.Service]*lab.Host{onPod: c.b1, onHost: c.B} {
			s.InternalPolicy = svc.Local
			c.reaches(c.b2, c.clusterIP(c.apply(s)), endpoint)
			c.reaches(c.B, c.clusterIP(s), endpoint)
			c.dropped(c.a1, c.clusterIP(s))
			c.dropped(c.A, c.clusterIP(s))
			c.reaches(c.R, c.nodePort(s, c.A), endpoint)
		}
	}},
	{"25 external Local keeps the client's address", both, func(c *trial) {
		s := c.service(c.b1, c.c1)
		s.ExternalPolicy, s.LoadBalancerIPs = svc.Local, []netip.Addr{c.outsideAddr(c.B), c.outsideAddr(c.A)}
		c.apply(s)
		for _, to := range []svc.Frontend{c.nodePort(s, c.B), c.at(s.LoadBalancerIPs[0], 80)} {
			c.reaches(c.R, to, c.b1)
			c.seenAs(c.R, to, c.R.Addr(c.family))
		}
		c.dropped(c.R, c.nodePort(s, c.A))
		c.dropped(c.R, c.at(s.LoadBalancerIPs[1], 80))
	}},
	{"26 external Local still serves inside clients", both, func(c *trial) {
		s := c.service(c.b1, c.c1)
		s.ExternalPolicy, s.LoadBalancerIPs = svc.Local, []netip.Addr{c.outsideAddr(c.B)}
		balancer := c.at(c.apply(s).LoadBalancerIPs[0], 80)
		c.reaches(c.A, c.nodePort(s, c.A), c.b1, c.c1)
		for _, client := range []*lab.Host{c.a1, c.A, c.b1, c.b2} {
			c.reaches(client, balancer, c.b1, c.c1)
		}
		c.seenAs(c.a1, balancer, c.a1.Addr(c.family))
		c.dropped(c.c1, c.nodePort(s, c.A))
	}},
	{"29 terminating endpoints are the last resort", both, func(c *trial) {
		s := c.service(c.b1, c.c1, c.b2)
		s.Endpoints[0].State, s.Endpoints[2].State = svc.Terminating, svc.Draining
		c.reaches(c.a1, c.clusterIP(c.apply(s)), c.c1)
		s.Endpoints[1].State = svc.Terminating
		c.reaches(c.a1, c.clusterIP(c.apply(s)), c.b1, c.c1)
		c.reaches(c.R, c.nodePort(s, c.A), c.b1, c.c1)
	}},
	{"30 the same under Local, on their own node", both, func(c *trial) {
		s := c.service(c.b1, c.c1)
		s.InternalPolicy, s.ExternalPolicy, s.Endpoints[0].State = svc.Local, svc.Local, svc.Terminating
		c.reaches(c.b2, c.clusterIP(c.apply(s)), c.b1)
		c.reaches(c.R, c.nodePort(s, c.B), c.b1)
		c.dropped(c.a1, c.clusterIP(s))
		c.dropped(c.R, c.nodePort(s, c.A))
	}},
	{"31 zones", both, func(c *trial) {
		for _, hinted := range []bool{true, false} {
			s := c.near(hinted, svc.SameZone, c.a2, c.b1, c.c1)
			c.reaches(c.a1, c.clusterIP(c.apply(s)), c.a2)
			c.reaches(c.b2, c.clusterIP(s), c.b1, c.c1)
			s.Endpoints = s.Endpoints[1:]
			c.reaches(c.a1, c.clusterIP(c.apply(s)), c.b1, c.c1)
		}
	}},
	{"32 the node, then its zone", both, func(c *trial) {
		for _, hinted := range []bool{true, false} {
			s := c.near(hinted, svc.SameNode, c.a2, c.c1, c.b1)
			for _, want := range []*lab.Host{c.b1, c.c1, c.a2} {
				c.reaches(c.b2, c.clusterIP(c.apply(s)), want)
				s.Endpoints = s.Endpoints[:len(s.Endpoints)-1]
			}
		}
	}},
}

// near returns a service that prefers near endpoints: by hints, as Kubernetes writes them, or by
// its own preference, which Kubernetes' controller turns into hints.
func (c *trial) near(hinted bool, prefer svc.Preference, pods ...*lab.Host) *svc.Service {
	s := c.service(pods...)
	for i, pod := range pods {
		e := &s.Endpoints[i]
		e.Zone = map[byte]string{'a': "east", 'b': "west", 'c': "west"}[pod.Name[0]]
		if !hinted && c.Kube == nil {
			s.Prefer = prefer
		} else if e.ForZones = []string{e.Zone}; prefer == svc.SameNode {
			e.ForNodes = []string{fmt.Sprint("node-", pod.Name[0]-'a'+1)}
		}
	}
	return s
}
