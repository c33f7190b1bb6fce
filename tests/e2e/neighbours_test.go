package e2e

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/internal/linux/kernel"
	"twill/svc"
)

// These tests put twill beside other software, and look at what happens to both.

// A machine that boots with a saved ruleset has that in place of twill's own when the daemon starts.
func TestASavedRulesetLoadsAndIsCorrected(t *testing.T) {
	labtest.Engines(t, func(t *testing.T, engine string) {
		t.Parallel()
		b := labtest.New(t, 1, labtest.On(engine, lab.Dual, "--metrics-service-bytes"))
		n := b.Nodes[0]
		client, one, two := labtest.Pod(t, n, "client"), labtest.Pod(t, n, "one"), labtest.Pod(t, n, "two")
		sticky, hashed := labtest.Web("sticky", one.Host, two.Host), labtest.Web("hashed", one.Host, two.Host)
		sticky.AffinitySeconds, sticky.ExternalPolicy, sticky.Ports[0].NodePort = 600, svc.Local, 30080
		sticky.LoadBalancerIPs = lab.Dual.Pick("198.18.0.1", "2001:db8:1::1")
		sticky.SourceRanges = []netip.Prefix{netip.MustParsePrefix("10.128.0.0/9"), netip.MustParsePrefix("fd00::/15")}
		hashed.Scheduler = svc.SourceHash
		addrs := slices.Concat(b.Apply(t, sticky).ClusterIPs, b.Apply(t, hashed).ClusterIPs, sticky.LoadBalancerIPs)
		ask := func() {
			for _, addr := range addrs {
				labtest.Reach(t, client.Host, lab.At(svc.TCP, addr, 80))
			}
		}
		ask() // This fills the sets of counts and of affinity.
		want, err := labtest.Holdings(n, engine)
		labtest.Check(t, err)
		// Twill's rules in another program's chain are saved too.
		labtest.Script(t, n.Host, n, "nft 'add table inet host; add chain inet host in { type filter hook forward priority 0; policy drop; }'")
		ask()
		saved := filepath.Join(t.TempDir(), "nftables.conf")
		labtest.Check(t, os.WriteFile(saved, []byte("flush ruleset\n"+labtest.Sh(t, n.Host, "nft list ruleset")), 0o600))
		load := func() { labtest.Script(t, n.Host, n, "nft -f "+saved+"; nft delete table inet host") }

		labtest.Check(t, n.Stop())
		load()
		// A copy need not mean what its comment says.
		labtest.Script(t, n.Host, n, `rule=$(nft -a list chain inet twill guard | grep -m1 comment)
			nft "replace rule inet twill guard handle ${rule##* } drop comment $(echo "$rule" | grep -o '".*"')"`)
		labtest.Start(t, n)
		labtest.AwaitHoldings(t, n, engine, want)
		ask()

		load()
		labtest.AwaitHoldings(t, n, engine, want)
		ask()
	})
}

func TestALocalDNSCacheGetsItsQueries(t *testing.T) {
	labtest.Engines(t, func(t *testing.T, engine string) {
		t.Parallel()
		b := labtest.Empty(t, labtest.On(engine, lab.Dual))
		n, addrs := b.Machine(t), lab.Dual.Pick("10.96.0.10", "fd00:10:96::a")
		labtest.Script(t, n.Host, n, `ip link add nodelocaldns type bridge
			for a in 169.254.20.10 10.96.0.10 fd00:10:96::a; do ip address add $a dev nodelocaldns nodad; done`)
		labtest.Start(t, n)
		client, coreDNS := labtest.Pod(t, n, "client"), labtest.Pod(t, n, "coredns")
		s := labtest.Web("kube-dns", coreDNS.Host)
		s.ClusterIPs = addrs
		for _, p := range slices.Clone(s.Ports) {
			p.Port = 53
			s.Ports = append(s.Ports, p)
		}
		b.Apply(t, s)
		for _, addr := range addrs {
			labtest.Check(t, n.ServeAt(svc.TCP, netip.AddrPortFrom(addr, 53)))
			labtest.Check(t, n.ServeAt(svc.UDP, netip.AddrPortFrom(addr, 53)))
		}
		expect := func(port uint16, want string) {
			t.Helper()
			for _, addr := range addrs {
				for _, from := range []*lab.Host{client.Host, n.Host} {
					labtest.AwaitServers(t, from, lab.At(svc.TCP, addr, port), want)
					labtest.AwaitServers(t, from, lab.At(svc.UDP, addr, port), want)
				}
			}
		}
		expect(53, n.Name)
		expect(80, "coredns")
		if report, _ := n.Twill("doctor"); strings.Contains(report, "nodelocaldns") {
			t.Errorf("doctor blames the cache:\n%s", report)
		}
		labtest.Script(t, n.Host, n, `nft 'add table inet cache; add chain inet cache skip
			add rule inet cache skip th dport 53 notrack; add rule inet cache skip th sport 53 notrack
			add chain inet cache in { type filter hook prerouting priority raw; }; add rule inet cache in jump skip
			add chain inet cache out { type filter hook output priority raw; }; add rule inet cache out jump skip'`)
		expect(53, n.Name)
		labtest.Script(t, n.Host, n, "nft delete table inet cache; ip link del nodelocaldns")
		expect(53, "coredns")
	})
}

// A cloud machine's only address may be alone in its prefix too.
func TestAnUplinkInTheServiceNetworkIsStillRefused(t *testing.T) {
	ordinary(t)
	n := labtest.Empty(t, lab.Options{}).Machine(t)
	labtest.Script(t, n.Host, n, `ip link add vpn0 up type bridge; ip address add 10.96.0.7 dev vpn0
		ip route add 10.96.0.8 dev vpn0 table 52`)
	labtest.Check(t, n.Start())
	labtest.Problem(t, n, "holds the address of vpn0")
}

// The machine-wide setting is off, as on a host of virtual machines, and the firewall forwards nothing.
func TestGuestsOnAnotherBridgeAreLeftAlone(t *testing.T) {
	labtest.Engines(t, func(t *testing.T, engine string) {
		t.Parallel()
		b := labtest.Empty(t, labtest.On(engine, lab.Dual))
		n := b.Machine(t)
		labtest.Script(t, n.Host, n, "sysctl -e net.bridge.bridge-nf-call-iptables=0 net.bridge.bridge-nf-call-ip6tables=0")
		one, two := labtest.Guests(t, n)
		labtest.Start(t, n)
		client, server := labtest.Pod(t, n, "client"), labtest.Pod(t, n, "server")
		for _, addr := range b.Apply(t, labtest.Web("web", server.Host)).ClusterIPs {
			labtest.Ask(t, client.Host, lab.At(svc.TCP, addr, 80))
		}
		labtest.Ask(t, one, lab.At(svc.TCP, two.Addrs[0], labtest.EchoPort))
		if report, _ := n.Twill("doctor"); strings.Contains(report, "nf_call") {
			t.Errorf("doctor wants the machine-wide setting:\n%s", report)
		}
	})
}

// The marks of wg-quick's first and fifth tunnels, of NetBird, and of Tailscale.
var vpnMarks = []uint32{51820, 51824, 0x1bd00, 0x1bd10, 0x1bd20, 0x80000}

func TestBesideVPNs(t *testing.T) {
	labtest.Engines(t, func(t *testing.T, engine string) {
		t.Parallel()
		d := newDuo(t, labtest.On(engine, lab.Dual))
		n := d.Nodes[0]
		// The router is a client, and its address is also a frontend's.
		balancer := netip.MustParseAddr("198.18.0.1")
		d.service.ExternalIPs, d.service.Ports[0].NodePort = []netip.Addr{balancer, d.Router.Addrs[0]}, 30080
		d.Apply(t, d.service)
		labtest.Check(t, d.Router.Route(balancer, n.Host))
		labtest.Check(t, n.Set(map[kernel.Sysctl]int{"net/ipv4/conf/all/src_valid_mark": 1}))
		outsider, err := d.AddOutsider("outsider", 9)
		labtest.Check(t, err)
		labtest.Check(t, outsider.Route(balancer, n.Host))
		labtest.Script(t, n.Host, n, `ip link add vpn0 up type bridge
			for ip in "ip -4" "ip -6"; do
				$ip rule add priority 5210 fwmark 0x80000/0xff0000 table main; $ip rule add priority 5270 table 52
				$ip rule add priority 105 table main suppress_prefixlength 0
				$ip rule add priority 110 not fwmark 0x1bd00 table 7120
				$ip route add default dev vpn0 table 51820
				$ip rule add not fwmark 51820 table 51820; $ip rule add table main suppress_prefixlength 0
			done`)
		for _, addr := range append(d.service.ClusterIPs, balancer) {
			labtest.Reach(t, d.client.Host, lab.At(svc.TCP, addr, 80))
			labtest.Reach(t, n.Host, lab.At(svc.UDP, addr, 80))
		}
		labtest.Reach(t, outsider, lab.At(svc.TCP, balancer, 80))
		labtest.Reach(t, d.Router, lab.At(svc.TCP, n.Addrs[0], 30080))

		labtest.Contains(t, labtest.Sh(t, n.Host, "ip route get 203.0.113.1"), "dev vpn0")
		labtest.Contains(t, labtest.Sh(t, n.Host, "ip route get 203.0.113.1 mark 51820"), "dev eth0")
		labtest.Contains(t, labtest.Sh(t, n.Host, fmt.Sprint("ip route get ", d.Router.Addrs[0], " mark 51820")), "dev eth0")
		labtest.Serve(t, n.Host, labtest.EchoPort)
		labtest.Serve(t, outsider, labtest.EchoPort)
		// wg-quick's mark has the bit by which kube-proxy claims a packet's masquerade.
		labtest.Check(t, outsider.Route(d.client.Addrs[0], n.Host))
		for _, mark := range vpnMarks {
			// What comes in, passes through or goes out gets the mark first, and is dropped last unless it still has it.
			labtest.Script(t, n.Host, n, fmt.Sprintf(`nft 'add table ip vpn; delete table ip vpn; table ip vpn {
				chain in { type filter hook prerouting priority -300; tcp dport %[1]d meta mark set %[2]d; }
				chain out { type route hook output priority -300; tcp dport %[1]d meta mark set %[2]d; }
				chain stays { type filter hook input priority 2000; tcp dport %[1]d meta mark != %[2]d drop; }
				chain leaves { type filter hook postrouting priority 2000; tcp dport %[1]d meta mark != %[2]d drop; }
			}'`, labtest.EchoPort, mark))
			labtest.Ask(t, outsider, lab.At(svc.TCP, n.Addrs[0], labtest.EchoPort))
			labtest.Ask(t, n.Host, lab.At(svc.TCP, outsider.Addrs[0], labtest.EchoPort))
			labtest.Ask(t, d.client.Host, lab.At(svc.TCP, outsider.Addrs[0], labtest.EchoPort))
		}
	})
}

func TestStrayAddressesAndRoutesAreRemoved(t *testing.T) {
	ordinary(t)
	d := newDuo(t, lab.Options{Stack: lab.Dual})
	n := d.Nodes[0]
	kept := fmt.Sprint("203.0.113.0/24 via ", d.client.Addrs[0])
	labtest.Script(t, n.Host, n, fmt.Sprintf(`ip route add %s
		veth=$(ip -br link show master cni0 | grep -om1 '^veth[0-9a-f]*')
		for dev in cni0 flannel.1 $veth; do
			metric=$((${metric:-200} + 1))
			ip address add 169.254.7.$metric/16 dev $dev; ip route add default dev $dev metric $metric
		done
		ip route add %s dev cni0; ip route add %s dev cni0; ip route add %s dev flannel.1
		ip address add 198.51.100.1/24 dev cni0`,
		kept, d.server.Addrs[0], d.server.Addrs[1], d.service.ClusterIPs[0]))
	gone := func(strays ...string) {
		t.Helper()
		labtest.Eventually(t, func() error {
			state := labtest.Script(t, n.Host, n, "ip -4 address; ip route; ip -6 route")
			for _, stray := range strays {
				if strings.Contains(state, stray) {
					return fmt.Errorf("the node still has %q:\n%s", stray, state)
				}
			}
			return nil
		})
	}
	gone("169.254.", "198.51.100.", "default dev",
		fmt.Sprint(d.server.Addrs[0], " dev"), fmt.Sprint(d.server.Addrs[1], " dev"), fmt.Sprint(d.service.ClusterIPs[0], " dev"))
	labtest.Contains(t, labtest.Sh(t, n.Host, "ip route"), kept)
	d.works(t)

	// With the gateway's addresses gone too, the bridge looks like another network's.
	labtest.Check(t, n.Signal(syscall.SIGSTOP))
	labtest.Script(t, n.Host, n, "ip address flush dev cni0 scope global; ip address add 198.51.100.1/24 dev cni0")
	labtest.Check(t, n.Signal(syscall.SIGCONT))
	gone("198.51.100.")
	d.works(t)
}

// Twill raises what is too low, and keeps what another program has set higher or needs.
func TestSettingsOfOthersAreKept(t *testing.T) {
	labtest.Engines(t, func(t *testing.T, engine string) {
		t.Parallel()
		n := labtest.Empty(t, labtest.On(engine, lab.Dual)).Machine(t)
		labtest.Script(t, n.Host, n, `nft 'add table ip host; add chain ip host c; add rule ip host c ct state new'
			sysctl net.netfilter.nf_conntrack_tcp_timeout_established=999999 net.ipv6.conf.eth0.accept_ra=1
			ip link add second up type bridge; sysctl net.ipv6.conf.second.accept_ra=1
			ip link add wired up type bridge; sysctl net.ipv6.conf.wired.accept_ra=1
			ip route add 2001:db8:7::/64 dev second proto ra`)
		if engine == "ipvs" {
			labtest.Sh(t, n.Host, "ipvsadm --set 99999 77 88")
		}
		labtest.Start(t, n)
		labtest.Contains(t, labtest.Script(t, n.Host, n, "sysctl -e net.netfilter.nf_conntrack_tcp_timeout_established net.ipv6.conf net.ipv4.conf"),
			"established = 999999", "eth0.accept_ra = 2", "second.accept_ra = 2", "wired.accept_ra = 1",
			"all.route_localnet = 0", "eth0.route_localnet = 0")
		if engine == "ipvs" {
			labtest.Contains(t, labtest.Sh(t, n.Host, "ipvsadm -L --timeout"), "99999 77 88")
		}
	})
}

func TestANodeReachesAWildcardUDPServerOfItsOwn(t *testing.T) {
	labtest.Engines(t, func(t *testing.T, engine string) {
		t.Parallel()
		b := labtest.New(t, 1, labtest.On(engine, lab.Dual))
		n := b.Nodes[0]
		labtest.Check(t, n.ServeAt(svc.UDP, netip.AddrPortFrom(netip.IPv6Unspecified(), labtest.EchoPort)))
		s := labtest.Web("own", n.Host)
		s.Ports[1].NodePort = 30053
		for _, addr := range b.Apply(t, s).ClusterIPs {
			labtest.Reach(t, n.Host, lab.At(svc.UDP, addr, 80))
			labtest.Reach(t, n.Host, lab.At(svc.UDP, n.Addr(addr), 30053))
		}
	})
}
