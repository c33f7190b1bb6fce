package faults

import (
	"bufio"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/internal/linux/kernel"
	"twill/internal/node/localapi"
	"twill/subnet"
	"twill/svc"
)

func TestPackets(t *testing.T) {
	everywhere(t, func(t *testing.T, s *scene) {
		s.works()
		s.steps(t,
			step{"no mark reaches the outer packet", noMarkLeaks}, step{"only a pod that reaches itself is masqueraded", onlyHairpinIsMasqueraded},
			step{"oversized datagrams", oversizedDatagrams}, step{"an external IP is a node's", externalIPOfANode},
			step{"a local policy from inside", localPolicyFromInside}, step{"source ports are reused", sourcePortsAreReused},
			step{"an idle connection outlasts keep-alive", idleTimeouts}, step{"forged sources", forgedSources},
		)
	})
}

func noMarkLeaks(s *scene) {
	s.sh(s.A.Host, `nft -f - <<EOF
table inet spy {
	counter marked {}; counter translated {}; counter every {}
	chain last { type filter hook postrouting priority 2000; meta nfproto ipv6 accept; oifname != "eth0" accept; counter name every
		meta mark != 0 counter name marked; udp dport { 8472, 8285 } ct status snat counter name translated; }
}
EOF`)
	defer s.sh(s.A.Host, "nft delete table inet spy")
	for _, from := range []*lab.Host{s.A.Host, s.a1} {
		labtest.Ask(s, from, web(svc.TCP, s.far))
		labtest.Ask(s, from, web(svc.UDP, s.far))
	}
	labtest.Ask(s, s.Router, lab.At(svc.TCP, s.A.Addrs[0], nodePort))
	for name, none := range map[string]bool{"marked": true, "translated": true, "every": false} {
		if count := s.sh(s.A.Host, "nft list counter inet spy %s", name); strings.Contains(count, "packets 0 ") != none {
			s.Errorf("on the uplink: %s", count)
		}
	}
}

func onlyHairpinIsMasqueraded(s *scene) {
	if s.engine == "userspace" {
		s.Skip("the proxy hides every client")
	}
	for _, service := range []svc.Service{s.self, s.near, s.far} {
		if a := labtest.Ask(s, s.a1, web(svc.UDP, service)); (a.Client != s.a1.Addrs[0]) != (service.Name == "self") {
			s.Errorf("%s saw %s", service.Name, a.Client)
		}
	}
}

// outside returns an address that the router sends to a node.
func (s *scene) outside(number byte, via *lab.Node) netip.Addr {
	addr := netip.AddrFrom4([4]byte{203, 0, 113, number})
	labtest.Check(s, s.Router.Route(addr, via.Host))
	return addr
}

func oversizedDatagrams(s *scene) {
	service := labtest.Web("balanced", s.b1)
	service.LoadBalancerIPs = []netip.Addr{s.outside(1, s.A)}
	s.Apply(s, service)
	for _, to := range []svc.Frontend{lab.At(svc.UDP, service.LoadBalancerIPs[0], 80), lab.At(svc.UDP, s.A.Addrs[0], nodePort)} {
		s.sh(s.Router, "ip route flush cache")
		conn, told := labtest.Dial(s, s.Router, to), false
		// By default a socket sets "don't fragment" until it is told of a smaller MTU, and then fragments.
		_, err := conn.Ask(1470)
		if told = errors.Is(err, unix.EMSGSIZE); told {
			_, err = conn.Ask(1470)
		}
		if narrower := s.backend != subnet.HostGW && s.engine != "userspace"; err != nil || narrower && !told {
			s.Errorf("to %s: %v; the router was told the MTU: %t", to, err, told)
		}
	}
	s.sh(s.Router, "ip route flush cache")
}

func externalIPOfANode(s *scene) {
	labtest.Serve(s, s.B.Host, labtest.EchoPort)
	service := labtest.Web("taker", s.a2)
	service.ExternalIPs = []netip.Addr{s.B.Addrs[0], s.Router.Addrs[0]}
	s.Apply(s, service)
	for _, h := range []*lab.Host{s.B.Host, s.Router} {
		labtest.AwaitServers(s, s.A.Host, lab.At(svc.TCP, h.Addrs[0], 80), "a2")
		labtest.AwaitServers(s, s.A.Host, echo(svc.TCP, h), h.Name)
	}
	s.works()
	s.Delete(s, "taker")
	s.Settle(s) // This needs the store.
}

func localPolicyFromInside(s *scene) {
	service := labtest.Web("local", s.b1)
	addr := s.outside(10, s.A)
	service.ExternalPolicy, service.LoadBalancerIPs = svc.Local, []netip.Addr{addr}
	s.Apply(s, service)
	to := lab.At(svc.TCP, addr, 80)
	labtest.Ask(s, s.a1, to)
	labtest.Ask(s, s.A.Host, to)
	if a, err := s.Router.Ask(to, labtest.Glance()); err == nil {
		s.Errorf("through A, %s answered", a.Server)
	}
	s.outside(10, s.B)
	if a := labtest.Ask(s, s.Router, to); a.Client != s.Router.Addrs[0] && s.engine != "userspace" {
		s.Errorf("through B, the endpoint saw %s", a.Client)
	}
	s.sh(s.Router, "ip route replace %s dev lan", addr)
	if _, err := s.Router.Ask(to, labtest.Glance()); err == nil || strings.Contains(s.sh(s.Router, "ip neigh show %s", addr), "lladdr") {
		s.Errorf("a node answers ARP for %s", addr)
	}
}

// synRetransmissions counts the connections of a host that stalled for a second.
func (s *scene) synRetransmissions(h *lab.Host) string {
	lines := strings.Split(s.sh(h, "grep TcpExt /proc/net/netstat"), "\n")
	return strings.Fields(lines[1])[slices.Index(strings.Fields(lines[0]), "TCPSynRetrans")]
}

func sourcePortsAreReused(s *scene) {
	client, other := labtest.Pod(s, s.A, "reuser").Host, labtest.Pod(s, s.B, "b2").Host
	s.sh(client, "sysctl net.ipv4.ip_local_port_range='40000 40099' net.ipv4.tcp_max_tw_buckets=0")
	service := s.Apply(s, labtest.Web("reused", s.b1))
	labtest.ReachPod(s, s.a1, other)
	for _, endpoint := range []*lab.Host{s.b1, other} {
		service.Endpoints = labtest.Endpoints(endpoint)
		s.Apply(s, service)
		for i := range 150 + 600/labtest.Slowdown()/labtest.Slowdown() {
			if a := labtest.Ask(s, client, web(svc.TCP, service)); a.Server != endpoint.Name {
				s.Fatalf("connection %d went to %s, want %s", i, a.Server, endpoint.Name)
			}
		}
	}
	if stalls := s.synRetransmissions(client); stalls != "0" && labtest.Slowdown() == 1 {
		s.Errorf("%s connections had to send their SYN again", stalls)
	}
}

func idleTimeouts(s *scene) {
	const keepAlive = 7200
	labtest.Dial(s, s.a1, web(svc.TCP, s.far))
	labtest.Check(s, s.A.Do(func() error {
		if seconds, err := kernel.Sysctl("net/netfilter/nf_conntrack_tcp_timeout_established").Get(); err != nil || seconds <= keepAlive {
			return errors.Join(fmt.Errorf("conntrack forgets after %d s", seconds), err)
		}
		return nil
	}))
	if s.engine == "ipvs" {
		// The connection's own timer, in minutes and seconds.
		labtest.Contains(s, s.sh(s.A.Host, "ipvsadm -Lnc | grep ESTABLISHED"), "TCP 1439:")
	}
}

func forgedSources(s *scene) {
	if s.backend != subnet.UDP {
		s.Skip("only the udp backend sees its packets")
	}
	c := s.Machine(s)
	third := labtest.Start(s, c).Subnets[0].Addr().Next()
	labtest.Check(s, s.AwaitMesh(labtest.Context(s)))
	capture, err := s.b1.Capture()
	labtest.Check(s, err)
	sources := []netip.Addr{third, s.b1.Addrs[0].Next(), s.a1.Addrs[0]}
	for _, source := range sources {
		_, err := labtest.Dial(s, s.A.Host, lab.At(svc.UDP, s.B.Addrs[0], 8285)).Write(lab.Datagram(source, netip.AddrPortFrom(s.b1.Addrs[0], 9)))
		labtest.Check(s, err)
	}
	s.works()
	packets, err := capture.Stop()
	labtest.Check(s, err)
	packets = slices.DeleteFunc(packets, func(p lab.Packet) bool { return p.To.Port() != 9 })
	if counted := labtest.Metric(s, s.B, `twill_tunnel_drops_total{reason="forged-source"}`); len(packets) != 1 || packets[0].From.Addr() != sources[2] || counted != 2 {
		s.Errorf("%v were counted, and these arrived: %+v", counted, packets)
	}
}

// A resolver asks for two kinds of record at once, from one new socket. The two datagrams race to make one conntrack entry.
func TestRacingQueries(t *testing.T) {
	everywhere(t, func(t *testing.T, s *scene) {
		sockets := 2000
		if labtest.FullMatrix() {
			sockets = 100_000
		}
		to := web(svc.UDP, s.Apply(t, labtest.Web("dns", s.a2, s.b1)))
		s.works()
		// Short timeouts keep the entries of so many sockets from filling the table, which all namespaces share.
		for _, n := range s.Nodes {
			labtest.Check(t, n.Set(map[kernel.Sysctl]int{"net/netfilter/nf_conntrack_udp_timeout": 2 * labtest.Slowdown(), "net/netfilter/nf_conntrack_udp_timeout_stream": 2 * labtest.Slowdown()}))
		}
		var lost atomic.Int64
		for i := 0; i < sockets/labtest.Slowdown()/labtest.Slowdown() && lost.Load() == 0; i++ {
			conn, err := s.a1.Dial(to, labtest.Patience())
			labtest.Check(t, err)
			lost.Add(int64(race(conn.Conn.(*net.UDPConn))))
			labtest.Check(t, conn.Close())
		}
		if failures := labtest.Metric(t, s.A, "twill_conntrack_insert_failures_total"); lost.Load() > 0 {
			t.Errorf("%d answers were lost, and %v inserts failed", lost.Load(), failures)
		}
	})
}

// race sends two datagrams from two threads, and returns how many got no answer.
func race(conn *net.UDPConn) (lost int) {
	raw, _ := conn.SyscallConn() // An open socket has one.
	var (
		wg    sync.WaitGroup
		ready atomic.Int32
	)
	for range 2 {
		wg.Go(func() {
			// The connection's own Write would take turns.
			_ = raw.Control(func(fd uintptr) {
				const spins = 100_000
				for i, n := 0, ready.Add(1); n < 2 && i < spins; i, n = i+1, ready.Load() { //nolint:revive // It waits for the other.
				}
				_, _ = unix.Write(int(fd), []byte("?"))
			})
		})
	}
	wg.Wait()
	_ = conn.SetDeadline(time.Now().Add(labtest.Patience() / 3))
	for range 2 {
		if _, err := conn.Read(make([]byte, 100)); err != nil {
			lost++
		}
	}
	return lost
}

func TestTheLocalAPIBoundsRateAndSize(t *testing.T) {
	s := once(t)
	socket := s.A.Paths.Socket()
	_, err := localapi.GetText(labtest.Context(t), socket, localapi.PathStatus+"?"+strings.Repeat("x", 64<<10))
	if err == nil {
		t.Error("a huge request was answered")
	}
	// With a connection for each request, or a wait for each answer, a busy machine stays below the limit.
	conn, err := net.Dial("unix", socket)
	labtest.Check(t, err)
	var flood sync.WaitGroup
	defer flood.Wait()
	defer conn.Close()
	flood.Go(func() {
		for requests := []byte(strings.Repeat("GET /v1/nothing HTTP/1.1\r\nHost: twill\r\n\r\n", 100)); ; {
			if _, err := conn.Write(requests); err != nil {
				return
			}
		}
	})
	var refused atomic.Bool
	flood.Go(func() {
		for lines := bufio.NewScanner(conn); lines.Scan(); {
			if strings.Contains(lines.Text(), "too often") {
				refused.Store(true)
			}
		}
	})
	labtest.Eventually(t, func() error {
		if !refused.Load() {
			return errors.New("no request was refused")
		}
		return nil
	})
	labtest.Pod(t, s.A, "meanwhile")
}

// The daemon sees folders in which every program that it might run is missing.
func TestNoTools(t *testing.T) {
	labtest.Costly(t)
	everywhere(t, func(t *testing.T, s *scene) {
		labtest.Check(t, s.A.Stop())
		s.sh(s.A.Host, "nft flush ruleset; ip link del cni0")
		daemon := s.A.Command(append([]string{"daemon", "--etcd-endpoints", s.EtcdURL().String(), "--ip-masq"}, s.Flags...)...)
		cmd := labtest.Command(t, "unshare --mount sh -ec")
		cmd.Env, cmd.Args = daemon.Env, slices.Concat(cmd.Args, []string{`for dir in /usr/sbin /sbin /usr/bin; do /usr/bin/mount -t tmpfs none $dir; done; exec "$@"`, "sh"}, daemon.Args)
		labtest.Check(t, s.A.StartProcess(cmd))
		s.awaitWell(s.A)
		labtest.Reach(t, labtest.Pod(t, s.A, "new").Host, web(svc.TCP, s.far))
		labtest.Reach(t, s.Router, lab.At(svc.TCP, s.A.Addrs[0], hostPort))
	})
}
