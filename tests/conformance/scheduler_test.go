package conformance

import (
	"errors"
	"math"
	"net/netip"
	"slices"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/svc"
)

// weighted applies a service whose endpoints b1, b2 and c1 have the weights 1, 2 and 7.
func (c *trial) weighted(scheduler svc.Scheduler) *svc.Service {
	s := c.service(c.b1, c.b2, c.c1)
	s.Scheduler, s.Endpoints[0].Weight, s.Endpoints[1].Weight, s.Endpoints[2].Weight = scheduler, 1, 2, 7
	return c.apply(s)
}

// held opens connections and keeps them, and counts who has them.
func (c *trial) held(s *svc.Service, count int) map[string]int {
	counts := map[string]int{}
	for range count {
		a, err := labtest.Dial(c, c.a1, c.clusterIP(s)).Ask(0)
		labtest.Check(c, err)
		counts[a.Server]++
	}
	return counts
}

func (c *trial) want(what string, got map[string]int, b1, b2, c1 int) {
	c.Helper()
	if got["b1"] != b1 || got["b2"] != b2 || got["c1"] != c1 {
		c.Errorf("%s: %v, want b1:%d b2:%d c1:%d", what, got, b1, b2, c1)
	}
}

// schedulers shows each scheduler by what tells it from the default.
var schedulers = map[svc.Scheduler]func(c *trial, s *svc.Service){
	svc.Random:             func(c *trial, s *svc.Service) { c.reaches(c.a1, c.clusterIP(s), c.b1, c.b2, c.c1) },
	svc.RoundRobin:         func(c *trial, s *svc.Service) { c.want("turns", c.tally(c.a1, c.clusterIP(s), 9), 3, 3, 3) },
	svc.WeightedRoundRobin: func(c *trial, s *svc.Service) { c.want("turns", c.tally(c.a1, c.clusterIP(s), 20), 2, 4, 14) },
	svc.LeastConnection:    func(c *trial, s *svc.Service) { c.want("open", c.held(s, 6), 2, 2, 2) },
	svc.WeightedLeastConnection: func(c *trial, s *svc.Service) {
		c.want("first three", c.held(s, 3), 1, 1, 1)
		c.want("next seven", c.held(s, 7), 0, 1, 6)
	},
	svc.ShortestExpectedDelay: func(c *trial, s *svc.Service) { c.want("first three", c.held(s, 3), 0, 0, 3) },
	svc.NeverQueue: func(c *trial, s *svc.Service) {
		c.want("first three", c.held(s, 3), 1, 1, 1)
		c.want("next four", c.held(s, 4), 0, 0, 4)
	},
	svc.Failover:                          func(c *trial, s *svc.Service) { c.want("open", c.held(s, 10), 0, 0, 10) },
	svc.SourceHash:                        sameForEachClient,
	svc.Maglev:                            sameForEachClient,
	svc.DestinationHash:                   sameForAllClients,
	svc.LocalityLeastConnection:           sameForAllClients,
	svc.LocalityLeastConnectionReplicated: sameForAllClients,
}

func sameForEachClient(c *trial, s *svc.Service) {
	for _, client := range []*lab.Host{c.a1, c.a2} {
		c.pinned(client, c.clusterIP(s))
	}
	// Among many clients, more than one endpoint is picked.
	servers := map[string]bool{}
	for i := 0; len(servers) < 2; i++ {
		if i == 200 {
			c.Fatalf("%d clients all reached %v", i, servers)
		}
		source := lab.OnLink(c.LAN(10 + i))[slices.Index(c.R.Addrs, c.family)]
		labtest.Check(c, c.crowd.Configure("eth0", []netip.Prefix{source}, nil))
		conn, err := c.crowd.DialFrom(netip.AddrPortFrom(source.Addr(), 0), c.nodePort(s, c.A), labtest.Patience())
		labtest.Check(c, err)
		a, err := conn.Ask(0)
		labtest.Check(c, errors.Join(err, conn.Close()))
		servers[a.Server] = true
	}
}

func sameForAllClients(c *trial, s *svc.Service) {
	if one, two := c.pinned(c.a1, c.clusterIP(s)), c.pinned(c.a2, c.clusterIP(s)); one != two {
		c.Fatalf("one client has %s and another %s", one, two)
	}
}

// has lists the schedulers of the engines that do not have all of IPVS's.
var has = map[string][]svc.Scheduler{
	"nftables":  {svc.Random, svc.SourceHash},
	"userspace": {svc.RoundRobin, svc.WeightedRoundRobin},
}

var schedulerCases = func() []testCase {
	cases := []testCase{{"weights 1:2:7", both, func(c *trial) {
		requests := max(2000/labtest.Slowdown(), 200)
		counts := c.tally(c.a1, c.clusterIP(c.weighted(svc.DefaultScheduler)), requests)
		c.Logf("of %d requests: %v", requests, counts)
		for server, share := range map[string]float64{"b1": 0.1, "b2": 0.2, "c1": 0.7} {
			// Chance alone is this far out once in a billion.
			if mean := share * float64(requests); math.Abs(float64(counts[server])-mean) > 6.1*math.Sqrt(mean*(1-share)) {
				c.Errorf("%s answered %d, want about %.0f", server, counts[server], mean)
			}
		}
	}}}
	for scheduler, show := range schedulers {
		cases = append(cases, testCase{"scheduler " + scheduler.String(), tcpOnly, func(c *trial) {
			s := c.weighted(scheduler)
			if slices.Contains(has[c.engine], scheduler) || c.engine == "ipvs" && scheduler != svc.Random {
				show(c, s)
				return
			}
			c.ask(c.a1, c.clusterIP(s))
			labtest.Problem(c, c.Nodes[0], s.Name+`"`, "no scheduler "+scheduler.String())
		}})
	}
	return cases
}()
