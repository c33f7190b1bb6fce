package faults

import (
	"errors"
	"fmt"
	"math"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/miekg/dns"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/internal/provision/setup"
	"twill/svc"
)

func (s *scene) editNetwork(e setup.NetworkEdit) {
	s.Helper()
	labtest.Eventually(s, func() error {
		_, err := setup.SetNetwork(labtest.Context(s), s.Store, nil, e, false)
		return err
	})
}

func widening(to string) setup.NetworkEdit {
	return setup.NetworkEdit{Ranges: setup.Ranges{Pods: []netip.Prefix{netip.MustParsePrefix(to)}}}
}

// awaitEdit waits until both nodes have the domain and the pod network of an edit.
func (s *scene) awaitEdit(e setup.NetworkEdit) {
	s.Helper()
	for _, n := range []*lab.Node{s.A, s.B} {
		labtest.Check(s, n.Await(labtest.Context(s), func(status lab.Status) bool {
			env, _ := os.ReadFile(n.Paths.SubnetFile)
			hasRange := len(e.Pods) == 0 || strings.Contains(string(env), e.Pods[0].String())
			hasDomain := status.DNS != nil && slices.ContainsFunc(status.DNS.Search, func(name string) bool {
				return strings.HasSuffix(name, e.Domain)
			})
			return status.Ready && hasRange && hasDomain
		}))
	}
}

// manyEndpoints returns addresses in the pod network that no node has.
func manyEndpoints(count int) (endpoints []svc.Endpoint) {
	for i := range count {
		endpoints = append(endpoints, svc.Endpoint{Addr: netip.AddrFrom4([4]byte{10, 244, byte(200 + i/250), byte(2 + i%250)})})
	}
	return endpoints
}

// countStoreBytes returns what tells how much etcd has sent to A since.
func (s *scene) countStoreBytes() func() int {
	s.sh(s.Router, `nft 'add table ip tally; add chain ip tally out { type filter hook output priority 0; }
		add rule ip tally out ip daddr %s tcp sport 2379 counter'`, s.A.Addrs[0])
	return func() int {
		count, err := strconv.Atoi(regexp.MustCompile(`bytes (\d+)`).FindStringSubmatch(s.sh(s.Router, "nft list table ip tally"))[1])
		labtest.Check(s, err)
		return count
	}
}

func (s *scene) lookUp(server netip.Addr, name string) error {
	client := dns.Client{Timeout: 25 * labtest.Glance()}
	return s.a1.Do(func() error {
		reply, _, err := client.Exchange(new(dns.Msg).SetQuestion(name+".", dns.TypeA), netip.AddrPortFrom(server, 53).String())
		if err == nil && len(reply.Answer) == 0 {
			err = errors.New(dns.RcodeToString[reply.Rcode])
		}
		return err
	})
}

func TestAChangeOfTheConfigDisturbsNothingElse(t *testing.T) {
	labtest.Costly(t)
	everywhere(t, func(t *testing.T, s *scene) {
		// A listing of the services would bring this one, which is far larger than all else in the store.
		const endpoints, bytesEach = 2000, 20
		s.Apply(t, svc.Service{Name: "ballast", Ports: []svc.Port{{Port: 80}}, Endpoints: manyEndpoints(endpoints)})
		s.works()
		server := labtest.Ready(t, s.A).DNS.Servers[0]
		labtest.Resolve(t, s.a1, server, "far")
		conn, rate := labtest.Dial(t, s.a1, web(svc.TCP, s.far)), 200/labtest.Slowdown()
		datagrams := []svc.Frontend{echo(svc.UDP, s.b1), web(svc.UDP, s.far)}
		loads := map[string]*labtest.Load{
			"datagrams": labtest.Repeat(rate, 50, func(n int) error {
				_, err := s.a1.Ask(datagrams[n%2], 25*labtest.Glance())
				return err
			}),
			"names":           labtest.Repeat(rate, 50, func(int) error { return s.lookUp(server, "far") }),
			"open connection": labtest.Repeat(rate, 1, func(int) error { _, err := conn.Ask(0); return err }),
			"readiness": labtest.Repeat(rate, 5, func(int) error {
				status, err := s.A.Status(t.Context())
				if err == nil && !status.Ready {
					err = fmt.Errorf("the node is not ready: %v", status.Problems)
				}
				return err
			}),
		}
		for _, load := range loads {
			defer load.Stop(t, math.MaxInt64)
		}
		storeBytes := s.countStoreBytes()
		for _, e := range []setup.NetworkEdit{{Domain: "corp.internal"}, widening("10.244.0.0/15"), widening("10.244.0.0/14")} {
			s.editNetwork(e)
			s.awaitEdit(e)
			loads["datagrams"].Await(t, 20)
		}
		s.Settle(t)
		for name, load := range loads {
			t.Run(name, func(t *testing.T) { load.Stop(t, 0) })
		}
		if got := storeBytes(); got > endpoints*bytesEach {
			t.Errorf("etcd sent the node %d bytes, so it has listed the services again", got)
		}
	})
}
