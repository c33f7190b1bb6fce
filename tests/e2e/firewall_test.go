package e2e

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/internal/linux/kernel"
	"twill/subnet"
	"twill/svc"
	"twill/svc/ipvs"
)

func TestDockersForwardPolicy(t *testing.T) {
	for _, engine := range []string{"nftables", "ipvs"} {
		for _, flavour := range []string{"nft", "legacy"} {
			t.Run(engine+"/iptables-"+flavour, func(t *testing.T) {
				labtest.NeedEngine(t, engine)
				labtest.NeedRoot(t)
				t.Parallel()
				testForwardPolicy(t, engine, []string{"iptables-" + flavour, "ip6tables-" + flavour})
			})
		}
	}
}

func testForwardPolicy(t *testing.T, engine string, programs []string) {
	b := labtest.Empty(t, labtest.On(engine, lab.Dual))
	before, after := b.Machine(t), b.Machine(t)
	if _, err := before.Run(labtest.Command(t, programs[0]+" -S")); err != nil {
		labtest.Skip(t, labtest.Modules, "the kernel has no "+programs[0])
	}
	drop := func(n *lab.Node) {
		for _, program := range programs {
			labtest.Sh(t, n.Host, program+" -P FORWARD DROP")
			labtest.Sh(t, n.Host, program+" -A FORWARD -p tcp --dport 9999 -j DROP")
		}
	}
	drop(before)
	labtest.Check(t, errors.Join(before.Start(), after.Start(), b.AwaitMesh(labtest.Context(t))))
	drop(after)
	one, two := labtest.Pod(t, before, "one"), labtest.Pod(t, after, "two")
	labtest.ReachPod(t, one.Host, two.Host)

	// Neither end of this connection is a pod.
	labtest.Serve(t, after.Host, labtest.EchoPort)
	s := labtest.Web("web", after.Host)
	s.Ports[0].NodePort = 30080
	b.Apply(t, s)
	for _, addr := range before.Addrs {
		labtest.Reach(t, b.Router, lab.At(svc.TCP, addr, 30080))
	}

	rules := labtest.Sh(t, after.Host, programs[0]+" -S FORWARD")
	if lines := strings.Split(strings.TrimSpace(rules), "\n"); len(lines) != 5 || lines[0] != "-P FORWARD DROP" || !strings.Contains(lines[1], "9999") {
		t.Errorf("want the policy, the host's own rule, and three of ours:\n%s", rules)
	}
	after.Flags = []string{"--iptables-forward-rules=false"}
	labtest.Check(t, after.Stop())
	labtest.Start(t, after)
	if rules := labtest.Sh(t, after.Host, programs[0]+" -S FORWARD"); strings.Contains(rules, "twill") {
		t.Errorf("with the flag off:\n%s", rules)
	}
	if _, err := one.Ask(lab.At(svc.TCP, two.Addrs[0], labtest.EchoPort), labtest.Glance()); err == nil {
		t.Error("traffic passes the policy with the flag off")
	}
}

func TestMasqueradeExceptions(t *testing.T) {
	ordinary(t)
	b := labtest.Empty(t, lab.Options{Stack: lab.Dual})
	labtest.Serve(t, b.Router, labtest.EchoPort)
	for _, flags := range [][]string{{"--ip-masq-except", "192.0.2.254/32,2001:db8::254/128"}, {"--ip-masq=false"}} {
		n := b.Machine(t)
		n.Flags = flags
		labtest.Start(t, n)
		pod := labtest.Pod(t, n, "pod")
		for _, addr := range pod.Addrs {
			labtest.Check(t, b.Router.Route(addr, n.Host))
			if got := labtest.Ask(t, pod.Host, lab.At(svc.TCP, b.Router.Addr(addr), labtest.EchoPort)).Client; got != addr {
				t.Errorf("with %v the outside sees %s, want %s", flags, got, addr)
			}
		}
	}
}

func TestBridgeNetfilterIsKeptOn(t *testing.T) {
	ordinary(t)
	b := labtest.New(t, 1, lab.Options{})
	n := b.Nodes[0]
	labtest.Check(t, errors.Join(n.Stop(), n.Set(map[kernel.Sysctl]int{"net/bridge/bridge-nf-call-iptables": 0})))
	labtest.Start(t, n)
	client, server := labtest.Pod(t, n, "client"), labtest.Pod(t, n, "server")
	labtest.Ask(t, client.Host, lab.At(svc.TCP, b.Apply(t, labtest.Web("web", server.Host)).ClusterIPs[0], 80))
}

// Host ports on 127.0.0.1 need route_localnet, which must not open the node's loopback to its pods.
func TestPodsCannotReachTheNodesLoopback(t *testing.T) {
	ordinary(t)
	n := labtest.New(t, 1, lab.Options{}).Nodes[0]
	labtest.Check(t, n.Serve(svc.TCP, labtest.EchoPort))
	pod, gateway := labtest.Pod(t, n, "pod"), labtest.Ready(t, n).Subnets[0].Addr().Next()
	pod.Silence()
	labtest.Check(t, pod.Set(map[kernel.Sysctl]int{"net/ipv4/conf/all/route_localnet": 1}))
	labtest.Sh(t, pod.Host, "ip link set lo down")
	labtest.Sh(t, pod.Host, "ip address flush dev lo")
	labtest.Sh(t, pod.Host, fmt.Sprintf("ip route add 127.0.0.0/8 via %s", gateway))
	labtest.Ask(t, pod.Host, lab.At(svc.TCP, gateway, labtest.EchoPort))
	if answer, err := pod.Ask(lab.At(svc.TCP, netip.MustParseAddr("127.0.0.1"), labtest.EchoPort), labtest.Glance()); err == nil {
		t.Errorf("answered by %s", answer.Server)
	}
}

func TestChoiceOfEngine(t *testing.T) {
	labtest.NeedEngine(t, "ipvs")
	b := labtest.Empty(t, lab.Options{})
	fresh, guarded := b.Machine(t), b.Machine(t)
	labtest.Sh(t, guarded.Host, "ip6tables-nft -P INPUT DROP")
	expect := func(n *lab.Node, want string, flags ...string) {
		t.Helper()
		n.Flags = flags
		if got := labtest.Start(t, n).Engine; got != want {
			t.Errorf("%s with %v: the engine is %s, want %s", n.Name, flags, got, want)
		}
		labtest.Check(t, n.Stop())
	}
	expect(fresh, "ipvs")
	expect(guarded, "nftables")
	expect(fresh, "nftables", "--services", "nftables")
	expect(fresh, "nftables")
}

func TestForeignIPVSServicesAreLeftAlone(t *testing.T) {
	labtest.NeedEngine(t, "ipvs")
	d := newDuo(t, labtest.On("ipvs", lab.IPv4))
	node := d.Nodes[0]
	labtest.Sh(t, node.Host, "ipvsadm -A -t 203.0.113.1:80 -s lc")
	d.service.ExternalIPs = []netip.Addr{netip.MustParseAddr("203.0.113.1")}
	d.Apply(t, d.service)
	labtest.Problem(t, node, "another program has an IPVS service at 203.0.113.1:80/tcp")
	onBridge := lab.At(svc.TCP, subnet.Gateway(labtest.Ready(t, node).Subnets[0]), 80)
	labtest.Sh(t, node.Host, fmt.Sprint("ipvsadm -A -t ", onBridge.Addr))
	labtest.Sh(t, node.Host, fmt.Sprintf("ipvsadm -a -t %s -r %s:%d -m", onBridge.Addr, d.server.Addrs[0], labtest.EchoPort))
	labtest.Reach(t, d.client.Host, onBridge)
	labtest.Sh(t, node.Host, fmt.Sprint("ipvsadm -D -t ", onBridge.Addr))
	if addrs := labtest.Sh(t, node.Host, "ip address"); strings.Contains(addrs, "10.96.") || strings.Contains(addrs, "203.0.113") {
		t.Errorf("a service's address is bound:\n%s", addrs)
	}
	labtest.Check(t, node.Stop())
	labtest.Twill(t, node, "reset", "--force")
	if left := labtest.Sh(t, node.Host, "ipvsadm -Sn"); left != "-A -t 203.0.113.1:80 -s lc\n" {
		t.Errorf("after a reset IPVS has:\n%s", left)
	}
}

// IPVS remembers an idle flow for longer than conntrack, which then takes the next sender for the client.
// The node starts without a service, so that IPVS's hook is newer than twill's chain of the same priority and runs first.
func TestAnIPVSFlowThatItsEndpointResumes(t *testing.T) {
	labtest.NeedEngine(t, "ipvs")
	d := newDuo(t, labtest.On("ipvs", lab.IPv4))
	d.works(t)
	const port = labtest.EchoPort + 1
	var endpoint *net.UDPConn
	labtest.Check(t, d.server.Do(func() (err error) {
		endpoint, err = net.ListenUDP("udp4", &net.UDPAddr{Port: port})
		return err
	}))
	defer endpoint.Close()
	s := labtest.Web("slow", d.server.Host)
	s.Ports = []svc.Port{{Protocol: svc.UDP, Port: 80, TargetPort: port}}
	client := labtest.Dial(t, d.client.Host, lab.At(svc.UDP, d.Apply(t, s).ClusterIPs[0], 80))
	deadline, buffer := time.Now().Add(labtest.Patience()), []byte{0}
	labtest.Check(t, errors.Join(endpoint.SetDeadline(deadline), client.SetDeadline(deadline)))
	send := func() netip.AddrPort {
		_, err := client.Write(buffer)
		labtest.Check(t, err)
		_, from, err := endpoint.ReadFromUDPAddrPort(buffer)
		labtest.Check(t, err)
		return from
	}

	first := send()
	labtest.Check(t, d.Nodes[0].Do(func() error { return netlink.ConntrackTableFlush(netlink.ConntrackTable) }))
	_, err := endpoint.WriteToUDPAddrPort(buffer, first)
	labtest.Check(t, err)
	_, err = client.Read(buffer)
	labtest.Check(t, err)
	if then := send(); then != first {
		t.Errorf("the client was %s, and is now %s", first, then)
	}
}

func TestMissingIPVSKeepsTheNodeUnready(t *testing.T) {
	ordinary(t)
	if ipvs.Probe() == nil {
		t.Skip("this kernel has IPVS")
	}
	b := labtest.Empty(t, labtest.On("ipvs", lab.IPv4))
	n := b.Machine(t)
	labtest.Check(t, n.Start())
	if labtest.Problem(t, n, "IPVS", "--services nftables").Ready {
		t.Error("the node is ready")
	}
}
