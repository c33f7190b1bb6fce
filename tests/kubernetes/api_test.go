// Package kubernetes tests twill against a real API server, and on a whole cluster with real kubelets.
package kubernetes

import (
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/svc"
)

func TestMain(m *testing.M) { labtest.Main(m) }

const events = "/api/v1/namespaces/default/events"

// A pair is an API server and two nodes: a client on one, and two servers on the other.
type pair struct {
	*labtest.Bed
	client, old, new *lab.Host
}

func newPair(t *testing.T, flags ...string) pair {
	labtest.NeedEngine(t, "nftables")
	t.Parallel()
	b := labtest.EmptyKube(t, labtest.On("nftables", lab.IPv4, flags...))
	labtest.Check(t, errors.Join(b.Machine(t).Start(), b.Machine(t).Start()))
	labtest.Check(t, b.AwaitMesh(labtest.Context(t)))
	return pair{b, labtest.Pod(t, b.Nodes[0], "client").Host, labtest.Pod(t, b.Nodes[1], "old").Host, labtest.Pod(t, b.Nodes[1], "new").Host}
}

func web(s svc.Service) svc.Frontend { return lab.At(svc.TCP, s.ClusterIPs[0], 80) }

func TestAPIServerRestart(t *testing.T) {
	p := newPair(t)
	s := p.Apply(t, labtest.Web("web", p.old))
	load := labtest.StartLoad(p.client, []svc.Frontend{web(s)}, 100, 10)
	defer load.Stop(t, 0)

	p.Kube.Kill()
	labtest.Problem(t, p.Nodes[0], "the API server at")
	// A daemon that starts now has only what it saved.
	p.Nodes[0].Kill()
	labtest.Start(t, p.Nodes[0])
	labtest.Ask(t, labtest.Pod(t, p.Nodes[0], "meanwhile").Host, web(s))

	p.Kube.Start(t)
	p.Put(t, labtest.Web("web", p.new))
	labtest.AwaitServers(t, p.client, web(s), "new")
	for _, n := range p.Nodes {
		labtest.Check(t, n.Await(labtest.Context(t), func(s lab.Status) bool { return len(s.Problems) == 0 }))
	}
}

// A server that has just started may refuse everyone, until it has read its roles.
func TestARefusalErasesNothing(t *testing.T) {
	p := newPair(t)
	saved := func() string {
		text, err := os.ReadFile(filepath.Join(p.Nodes[0].Paths.StateDir, "network.json"))
		labtest.Check(t, err)
		return string(text)
	}
	labtest.Contains(t, saved(), "serviceRanges")
	p.Kube.Delete(t, "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/twill")
	p.Kube.Kill()
	p.Kube.Start(t)
	labtest.Problem(t, p.Nodes[0], "ClusterRole")
	time.Sleep(7 * time.Second) // Each informer asks again within that time.
	labtest.Contains(t, saved(), "serviceRanges")
}

// A server that has restarted cannot say what happened before, so a watch from then is told that it has expired.
func TestExpiredWatch(t *testing.T) {
	p := newPair(t)
	moved, deleted := p.Put(t, labtest.Web("moved", p.old)), p.Apply(t, labtest.Web("deleted", p.old))
	labtest.Check(t, syscall.Kill(p.Nodes[0].PID(), syscall.SIGSTOP))
	p.Kube.Kill()
	p.Kube.Start(t)
	p.Put(t, labtest.Web("moved", p.new))
	p.Delete(t, deleted.Name)
	third := p.Machine(t)
	labtest.Start(t, third)
	p.Kube.Kill()
	p.Kube.Start(t)
	p.Kube.Shows(t, "/api/v1/services?watch=1&timeoutSeconds=1&resourceVersion=1", `"Expired"`)

	labtest.Check(t, syscall.Kill(p.Nodes[0].PID(), syscall.SIGCONT))
	labtest.AwaitServers(t, p.client, web(moved), "new")
	labtest.AwaitServers(t, p.client, web(deleted))
	labtest.ReachPod(t, p.client, labtest.Pod(t, third, "late").Host)
}

func TestDeletedNode(t *testing.T) {
	p := newPair(t)
	n, path := p.Nodes[1], "/api/v1/nodes/node-2"
	p.Kube.Shows(t, path, `"flannel.alpha.coreos.com/backend-type":"vxlan"`, `"flannel.alpha.coreos.com/public-ip":"192.0.2.2"`, "VtepMAC", "TwillIsUp")
	conn := labtest.Dial(t, p.client, lab.At(svc.TCP, p.old.Addrs[0], labtest.EchoPort))

	p.Kube.Delete(t, path)
	labtest.Problem(t, n, `no Node "node-2"`, "restart the kubelet")
	labtest.Check(t, p.Nodes[0].Await(labtest.Context(t), func(s lab.Status) bool { return s.Peers == 0 }))
	labtest.ReachPod(t, p.old, p.new)

	p.Kube.Register(t, n, "", p.Kube.PodCIDRs(n))
	_, err := conn.Ask(0)
	labtest.Check(t, err)

	// With another subnet it hands out no address while its pods have the old ones.
	p.Kube.Delete(t, path)
	p.Kube.Register(t, n, "", []netip.Prefix{netip.MustParsePrefix("10.244.77.0/24")})
	if labtest.Problem(t, n, "10.244.77.0/24", "delete those pods").Ready {
		t.Error("the node is ready on a subnet that it has lost")
	}
}

func TestMissingPodCIDR(t *testing.T) {
	p := newPair(t)
	n, err := p.AddMachine()
	labtest.Check(t, err)
	p.Kube.Register(t, n, "", nil)
	labtest.Check(t, n.Start())
	labtest.Problem(t, n, "pod CIDR", "--allocate-node-cidrs=true")
	p.Kube.Shows(t, events, "NoPodSubnet", "kubectl patch node node-3")
	labtest.Contains(t, n.Log(), "--allocate-node-cidrs=true")

	p.Kube.Register(t, n, "", p.Kube.PodCIDRs(n))
	labtest.Ready(t, n)
	labtest.ReachPod(t, p.client, labtest.Pod(t, n, "late").Host)
}

func TestNetworkIsFound(t *testing.T) {
	labtest.NeedEngine(t, "nftables")
	t.Parallel()
	b := labtest.EmptyKube(t, lab.Options{})
	labtest.Check(t, os.Remove(b.Kube.NetworkFile))
	n := b.Machine(t)
	expect := func(network, backend string) {
		t.Helper()
		labtest.Check(t, n.Start())
		labtest.Check(t, n.Await(labtest.Context(t), func(s lab.Status) bool {
			text, _ := os.ReadFile(n.Paths.SubnetFile) // There is none before the node is ready.
			return s.Ready && s.Backend == backend && strings.Contains(string(text), "NETWORK="+network)
		}))
		labtest.Check(t, n.Stop())
		labtest.Twill(t, n, "reset", "--force")
	}
	configMap := func(name, key, text string) string {
		return b.Kube.Apply(t, fmt.Sprintf(`{apiVersion: v1, kind: ConfigMap, metadata: {namespace: kube-system, name: %s}, data: {%s: %q}}`, name, key, text))
	}
	expect("10.244.0.0/16", "vxlan")
	configMap("kube-proxy", "config.conf", "clusterCIDR: 10.244.0.0/15")
	expect("10.244.0.0/15", "vxlan")
	configMap("kubeadm-config", "ClusterConfiguration", "networking: {podSubnet: 10.244.0.0/14}")
	expect("10.244.0.0/14", "vxlan")
	expectWith := func(part, network, backend string) {
		t.Helper()
		labtest.Check(t, os.WriteFile(b.Kube.NetworkFile, []byte(part), 0o600))
		expect(network, backend)
		labtest.Check(t, os.Remove(b.Kube.NetworkFile))
	}
	expectWith(`{"Network":"10.240.0.0/13"}`, "10.240.0.0/13", "vxlan")
	expectWith(`{"Backend":{"Type":"host-gw"}}`, "10.244.0.0/14", "host-gw")
	expectWith(`{"Backend":{"FastPath":true}}`, "10.244.0.0/14", "vxlan")
	configMap("kube-flannel-cfg", "net-conf.json", `{"Network":"10.240.0.0/12"}`)
	expect("10.240.0.0/12", "udp")
	flannel := configMap("kube-flannel-cfg", "net-conf.json", `{"Network":"10.240.0.0/12","Backend":{"Type":"host-gw"}}`)
	expectWith(`{"network":"10.240.0.0/13"}`, "10.240.0.0/13", "host-gw")
	expectWith(`{"backend":{"type":"vxlan"}}`, "10.240.0.0/12", "vxlan")
	expect("10.240.0.0/12", "host-gw")
	b.Kube.Delete(t, flannel)
	expect("10.240.0.0/12", "host-gw")

	psk := strings.Repeat("A", 43) + "="
	flannel = configMap("kube-flannel-cfg", "net-conf.json", `{"Network":"10.240.0.0/12","Backend":{"Type":"wireguard","PSK":"`+psk+`"}}`)
	expect("10.240.0.0/12", "wireguard")
	if nodes, err := b.Kube.Do(http.MethodGet, "/api/v1/nodes", ""); err != nil || strings.Contains(nodes, psk) {
		t.Errorf("the Nodes show the PSK, or %v", err)
	}
	b.Kube.Delete(t, flannel)
	labtest.Check(t, n.Start())
	labtest.Problem(t, n, "kept no copy since it held a PSK")
}

func TestServiceFaultsBecomeEvents(t *testing.T) {
	p := newPair(t, "--external-ip-ranges", "203.0.113.0/25")
	s := labtest.Web("web", p.old)
	s.ExternalIPs, s.Scheduler = []netip.Addr{netip.MustParseAddr("203.0.113.1"), netip.MustParseAddr("203.0.113.200"), p.new.Addrs[0]}, svc.Maglev
	p.Apply(t, s)
	labtest.AwaitServers(t, p.client, lab.At(svc.TCP, s.ExternalIPs[0], 80), "old")
	for _, addr := range s.ExternalIPs[1:] {
		if answer, err := p.client.Ask(lab.At(svc.TCP, addr, 80), labtest.Glance()); err == nil {
			t.Errorf("%s is answered by %s", addr, answer.Server)
		}
	}
	p.Kube.Shows(t, events, "203.0.113.200 is not served", "would take the traffic of a pod", "no scheduler mh")
}

func TestServicesOfOthersAreLeft(t *testing.T) {
	p := newPair(t)
	for _, label := range []string{svc.ProxyNameLabel, "service.kubernetes.io/headless"} {
		s := p.Apply(t, labtest.Web("web", p.old))
		labtest.AwaitServers(t, p.client, web(s), "old")
		p.Kube.Apply(t, strings.Replace(labtest.ServiceObject(s), `"metadata":{`, `"metadata":{"labels":{"`+label+`":"other"},`, 1))
		labtest.AwaitServers(t, p.client, web(s))
	}
}

func TestAddedServiceCIDR(t *testing.T) {
	p := newPair(t)
	p.Kube.Apply(t, `{apiVersion: networking.k8s.io/v1, kind: ServiceCIDR, metadata: {name: more}, spec: {cidrs: [10.112.0.0/24]}}`)
	s := labtest.Web("web", p.old)
	s.ClusterIPs = []netip.Addr{netip.MustParseAddr("10.112.0.9")}
	labtest.Eventually(t, func() error {
		_, err := p.Kube.Do("POST", "/api/v1/namespaces/default/services", labtest.ServiceObject(s))
		return err
	})
	labtest.AwaitServers(t, p.client, web(p.Put(t, s)), "old")
	labtest.AwaitServers(t, p.client, lab.At(svc.TCP, s.ClusterIPs[0].Next(), 80))
}

func TestHealthPortFailsOnALeavingNode(t *testing.T) {
	p := newPair(t)
	answers := func(path, status string) {
		t.Helper()
		labtest.Eventually(t, func() error {
			if answer := labtest.Get(t, p.Router, netip.AddrPortFrom(p.Nodes[0].Addrs[0], 10256), path); !strings.HasPrefix(answer, "HTTP/1.0 "+status) {
				return errors.New(answer)
			}
			return nil
		})
	}
	answers("/healthz", "200")
	health := labtest.Get(t, p.Router, netip.AddrPortFrom(p.Nodes[0].Addrs[0], 10256), "/healthz")
	labtest.Contains(t, strings.Join(strings.Fields(health), ""), `"status":{"IPv4":{"lastUpdated":"20`, `"healthy":true}}`)
	p.Kube.Apply(t, `{apiVersion: v1, kind: Node, metadata: {name: node-1},
  spec: {podCIDR: 10.244.1.0/24, podCIDRs: [10.244.1.0/24], taints: [{key: ToBeDeletedByClusterAutoscaler, effect: NoSchedule}]}}`)
	answers("/healthz", "503")
	answers("/livez", "200")
}

// The rules are of the kind that kube-router writes: on both nodes, on the addresses of pods, after DNAT.
func TestPolicyStaysInForce(t *testing.T) {
	labtest.Engines(t, func(t *testing.T, engine string) {
		for _, iptables := range []string{"iptables-nft", "iptables-legacy"} {
			t.Run(iptables, func(t *testing.T) {
				b := labtest.EmptyKube(t, labtest.On(engine, lab.IPv4))
				here, there := b.Machine(t), b.Machine(t)
				labtest.Start(t, here)
				labtest.Start(t, there)
				denied, allowed := labtest.Pod(t, here, "denied").Host, labtest.Pod(t, here, "allowed").Host
				servers := []*lab.Host{labtest.Pod(t, here, "near").Host, labtest.Pod(t, there, "far").Host}
				var targets []svc.Frontend
				for i, server := range servers {
					for _, rule := range []string{
						"-N KUBE-ROUTER-FORWARD", "-I FORWARD -j KUBE-ROUTER-FORWARD", "-I OUTPUT -j KUBE-ROUTER-FORWARD",
						fmt.Sprintf("-A KUBE-ROUTER-FORWARD -s %s -d %s -j DROP", denied.Addrs[0], server.Addrs[0]),
					} {
						labtest.Sh(t, b.Nodes[i].Host, iptables+" "+rule)
					}
					targets = append(targets, lab.At(svc.TCP, server.Addrs[0], labtest.EchoPort))
					// A proxy hides its clients.
					if s := b.Apply(t, labtest.Web(server.Name, server)); engine != "userspace" {
						targets = append(targets, web(s))
					}
				}
				// A start puts twill's own rules in the FORWARD chain.
				for _, n := range slices.Backward(b.Nodes) {
					labtest.Check(t, n.Stop())
					labtest.Start(t, n)
				}
				for _, to := range targets {
					labtest.Reach(t, allowed, to)
					if answer, err := denied.Ask(to, labtest.Glance()); err == nil {
						t.Errorf("the denied pod reached %s through %s", answer.Server, to)
					}
				}
			})
		}
	})
}
