package bench

import (
	"cmp"
	"fmt"
	"net/netip"
	"os"
	"runtime"
	"strings"
	"testing"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/subnet"
	"twill/svc"
)

const bare = "bare"

// A contender is one way from node to node. It has no backend if that is no overlay.
type contender struct {
	name, backend string
	// peer is the contender that it is compared with. Flannel's have none.
	peer string
}

func contenders() (all []contender) {
	all = append(all, contender{name: bare})
	for _, backend := range []subnet.BackendType{subnet.VXLAN, subnet.HostGW, subnet.UDP} {
		theirs := "flannel " + string(backend)
		all = append(all, contender{name: theirs, backend: lab.BackendOf(backend)}, contender{string(backend), lab.BackendOf(backend), theirs})
		if backend == subnet.VXLAN {
			all = append(all, contender{"vxlan, fast path", labtest.FastPath, theirs})
		}
	}
	// Flannel's own needs the kernel's WireGuard, so encryption's cost is shown against none.
	return append(all, contender{"wireguard", lab.BackendOf(subnet.WireGuard), "vxlan"})
}

func (c contender) isFlannel() bool { return strings.HasPrefix(c.name, "flannel") }

func (c contender) build(b *testing.B) (path, *labtest.Bed) {
	o := labtest.On("nftables", lab.IPv4)
	o.Backend = c.backend
	bed := labtest.Empty(b, o)
	var hosts []*lab.Host
	for _, name := range []string{"from", "to"} {
		switch n := bed.Machine(b); {
		case c.name == bare:
			labtest.Serve(b, n.Host, labtest.EchoPort)
			hosts = append(hosts, n.Host)
			continue
		case c.isFlannel():
			bed.StartFlannel(b, n)
		default:
			labtest.Start(b, n)
		}
		hosts = append(hosts, labtest.Pod(b, bed.Nodes[len(hosts)], name).Host)
	}
	labtest.ReachPod(b, hosts[0], hosts[1])
	p := path{b: b, from: hosts[0], to: hosts[1]}
	switch p.service = p.target(); {
	case c.isFlannel():
		// One rule is the least that any mode of kube-proxy can cost.
		p.service = netip.MustParseAddrPort("10.96.0.9:80")
		labtest.Sh(b, bed.Nodes[0].Host, fmt.Sprintf("iptables -t nat -A PREROUTING -d %s -p tcp --dport 80 -j DNAT --to %s", p.service.Addr(), p.target()))
	case c.name != bare:
		s := bed.Apply(b, svc.Service{Name: "bench", Endpoints: labtest.Endpoints(p.to), Ports: []svc.Port{{Port: 80, TargetPort: servedPort}}})
		p.service = netip.AddrPortFrom(s.ClusterIPs[0], 80)
	}
	// A bridge that passes frames to netfilter is a node's habit, and not a switch's.
	labtest.Sh(b, bed.Router, "sysctl -e net.bridge.bridge-nf-call-iptables=0")
	return p, bed
}

// The measures of a path.
var (
	oneStream      = measure{"One TCP stream", "Gbit/s", true}
	eightStreams   = measure{"Eight TCP streams", "Gbit/s", true}
	cpu            = measure{"CPU per gigabyte", "s", false}
	roundTrip      = measure{"Round trip", "µs", false}
	loaded         = measure{"Round trip beside a stream", "µs", false}
	datagrams      = measure{"Small UDP packets", "1,000/s", true}
	newConnections = measure{"New connections to a service", "1,000/s", true}
)

func (p path) measure(note func(measure, float64)) {
	gigabits, busy := p.streams(1)
	note(oneStream, gigabits)
	gigabits, _ = p.streams(8)
	note(eightStreams, gigabits)
	note(cpu, busy)
	note(roundTrip, p.roundTrip(roundLength/2))
	note(loaded, p.loadedRoundTrip())
	note(datagrams, p.datagrams())
	note(newConnections, p.connections())
}

func BenchmarkPaths(b *testing.B) {
	// Each blocking call of the loads must have a thread at once.
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(32))
	for _, offloads := range []string{"on", "off"} {
		b.Run("offloads "+offloads, func(b *testing.B) {
			r := &results{title: "Underlay offloads " + offloads}
			var paths []path
			for _, c := range contenders() {
				if c.isFlannel() && !hasFlannel() || !strings.Contains(c.name, os.Getenv(onlyVariable)) && c.name != bare {
					continue
				}
				p, bed := c.build(b)
				for _, n := range bed.Nodes {
					features := fmt.Sprintf("tso %s gso %[1]s tx-udp-segmentation %[1]s tx-udp_tnl-segmentation %[1]s tx-udp_tnl-csum-segmentation %[1]s", offloads)
					labtest.Sh(b, n.Host, "ethtool -K eth0 "+features)
					labtest.Sh(b, bed.Router, "ethtool -K "+n.Port()+" "+features)
				}
				paths, r.contenders = append(paths, p), append(r.contenders, c)
			}
			for round := range cmp.Or(rounds(), 21) {
				for turn := range paths {
					i := (round + turn) % len(paths)
					paths[i].measure(r.noter(r.contenders[i].name))
				}
			}
			r.publish(b)
			if offloads == "on" {
				r.publishChart(b)
			}
		})
	}
}
