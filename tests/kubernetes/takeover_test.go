package kubernetes

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/internal/provision/migrate"
	"twill/subnet"
	"twill/svc"
)

// predecessor returns a DaemonSet that runs one of the node's programs, as its image would.
func predecessor(name, command string) string {
	return fmt.Sprintf(`{apiVersion: apps/v1, kind: DaemonSet, metadata: {name: %[1]s, namespace: kube-system}, spec: {selector: {matchLabels: {app: %[1]s}},
  template: {metadata: {labels: {app: %[1]s}}, spec: {hostNetwork: true, hostPID: true, tolerations: [{operator: Exists}], containers: [
    {name: %[1]s, image: "localhost/busybox:lab", securityContext: {privileged: true}, command: [nsenter, -t, "1", -m, --, sh, -c, %[2]q],
     env: [{name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}]}]}}}}`, name, "exec "+command)
}

func (c *cluster) installPredecessors(mode, prepare string) {
	network, plugins := `{"Network":"10.244.0.0/16","Backend":{"Type":"vxlan"}}`, c.TempDir()
	labtest.InstallFlannel(c, plugins)
	for n := 1; n <= 2; n++ {
		c.sh(n, fmt.Sprintf(`%s
cp -L %s/* %s /opt/cni/bin; mkdir /etc/kube-flannel; echo '%s' >/etc/kube-flannel/net-conf.json
sysctl -qw net.ipv4.ip_forward=1 net.bridge.bridge-nf-call-iptables=1
echo '{"name":"cbr0","cniVersion":"0.3.1","plugins":[{"type":"flannel","delegate":{"hairpinMode":true,"isDefaultGateway":true}},
  {"type":"portmap","capabilities":{"portMappings":true}},{"type":"tuning","sysctl":{"net.core.somaxconn":"777"}}]}' >/etc/cni/net.d/10-flannel.conflist`,
			prepare, plugins, labtest.Plugin(c, "tuning"), network))
	}
	c.kubectl("-n kube-system create configmap kube-flannel-cfg --from-literal 'net-conf.json=" + network + "'")
	c.kubectl("-n kube-system create configmap kube-proxy --from-literal 'config.conf={kind: KubeProxyConfiguration, mode: " + mode + "}'")
	c.apply(predecessor("kube-flannel", labtest.Peer(c, "FLANNELD")+" --ip-masq --kube-subnet-mgr --kubeconfig-file "+c.dir+"/pki/admin.conf"))
	c.apply(predecessor("kube-proxy", fmt.Sprintf("%s --kubeconfig %s/pki/kube-proxy.conf --proxy-mode %s --cluster-cidr 10.244.0.0/16 --conntrack-max-per-core 0 --oom-score-adj 0",
		labtest.KubeProgram(c, "kube-proxy"), c.dir, mode)))
	c.await("app=kube-flannel", "node1", "node2")
	c.await("app=kube-proxy", "node1", "node2")
}

// rules returns all of a node's netfilter rules.
func (c *cluster) rules(node int) string {
	return c.sh(node, "nft list ruleset 2>/dev/null; iptables-legacy-save")
}

func (c *cluster) awaitNoRules(node int, traces ...string) {
	c.Helper()
	labtest.Eventually(c, func() error {
		rules := c.rules(node)
		for _, trace := range traces {
			if strings.Contains(rules, trace) {
				return fmt.Errorf("node %d still has: %.200s", node, rules[max(strings.Index(rules, trace), 0):])
			}
		}
		return nil
	})
}

func TestTakeover(t *testing.T) {
	const (
		legacy = "for name in ip ip6; do for end in '' -save -restore; do ln -sf xtables-legacy-multi /usr/sbin/${name}tables$end; done; done"
		// What a cluster of flannel and kube-proxy needs: no port of a service is open.
		closed = `for rule in '-i lo' '-m conntrack --ctstate ESTABLISHED,RELATED' '-p udp --dport 8472' '-p tcp --dport 10250'; do iptables -A INPUT $rule -j ACCEPT; done
iptables -P INPUT DROP; iptables -P FORWARD DROP`
	)
	for _, tc := range []struct{ name, mode, prepare string }{
		{"nftables", "nftables", ""}, {"iptables with a DROP policy", "iptables", closed}, {"legacy iptables", "iptables", legacy},
	} {
		t.Run(tc.name, func(t *testing.T) {
			labtest.Peer(t, "FLANNELD")
			c := newCluster(t)
			c.installPredecessors(tc.mode, tc.prepare)
			paths := c.workload()
			if tc.mode == "iptables" {
				paths = append(paths, path{c.nodes[0], lab.At(svc.TCP, netip.MustParseAddr("127.0.0.1"), nodePort)})
			}
			const listPods = `get pods -o jsonpath='{range .items[*]}{.metadata.uid} {.status.podIP} {.status.containerStatuses[0].containerID} {end}' -l 'app in (web,client)'`
			pods, tr := c.kubectl(listPods), startTraffic(t, paths)

			labtest.Contains(t, c.sh(1, "KUBECONFIG= HOME=/ "+filepath.Join(labtest.Bin(), "twill")+" migrate --check || true"), "In the way", "its cluster was not checked")
			var plan migrate.Report
			labtest.Check(t, json.Unmarshal([]byte(c.sh(1, filepath.Join(labtest.Bin(), "twill")+" migrate --check -o json")), &plan))
			labtest.Contains(t, strings.Join(plan.Changes, "\n"), "2 pods with 2 host ports", `"tuning"`, tc.mode+" mode")
			step := func(number int, node string) {
				t.Helper()
				c.sh(0, "cd ../..\n"+strings.ReplaceAll(strings.Join(plan.Steps[number-1].Commands, "\n"), "NODE", node))
			}
			step(1, "")
			step(2, "")
			step(3, "")
			for i, node := range []string{"node1", "node2"} {
				step(4, node)
				c.await(daemonPods, []string{"node1", "node2"}[:i+1]...)
				c.awaitNoRules(i+1, "KUBE-SVC", "KUBE-SERVICES", "kube-proxy {", "FLANNEL", "CNI-DN-")
				tr.goesOn(t, "the takeover of "+node)
			}
			// Twill's own pods get new addresses, and pass through the chained plugin.
			young := c.deploy("young", hostPort+2, "node1", "node2")
			labtest.Contains(t, c.kubectl("exec deploy/young -- cat /proc/sys/net/core/somaxconn"), "777")
			youngPort := lab.At(svc.TCP, c.nodes[0].Addrs[0], hostPort+2)
			labtest.Reach(t, c.outside, youngPort)

			c.kubectl("-n kube-system rollout restart daemonset twill")
			c.kubectl("-n kube-system rollout status daemonset twill --timeout 2m")
			tr.goesOn(t, "a roll")

			for i, node := range []string{"node1", "node2"} {
				step(5, node)
				c.await(daemonPods+"-back", []string{"node1", "node2"}[:i+1]...)
				c.awaitNoRules(i+1, "table inet twill")
				tr.goesOn(t, "the return of "+node)
			}
			labtest.Ask(t, c.outside, youngPort)
			labtest.ReachPod(t, c.deploy("youngest", hostPort+3, "node1", "node2")[0], young[1])
			tr.stop(t, 0)
			if now := c.kubectl(listPods); now != pods {
				t.Errorf("the pods were %s, and are %s", pods, now)
			}
			c.kubectl("delete deployment young --cascade=foreground")
			c.awaitNoRules(1, fmt.Sprint("dport ", hostPort+2))
		})
	}
}

// TestLossyTakeover measures the two that cannot be seamless, and holds them to what the docs say.
func TestLossyTakeover(t *testing.T) {
	for _, tc := range []struct {
		backend subnet.BackendType
		engine  string
	}{{subnet.UDP, "nftables"}, {subnet.VXLAN, "ipvs"}} {
		t.Run(string(tc.backend)+" and "+tc.engine, func(t *testing.T) {
			labtest.NeedEngine(t, tc.engine)
			labtest.Peer(t, "FLANNELD")
			b := labtest.EmptyKube(t, lab.Options{Backend: lab.BackendOf(tc.backend)})
			var (
				pods  []*lab.Host
				stops []func()
			)
			for range 2 {
				n := b.Machine(t)
				labtest.Sh(t, n.Host, "sysctl -w net.ipv4.ip_forward=1")
				b.StartFlannel(t, n)
				_, stop := b.Kube.StartKubeProxy(t, n, tc.engine)
				pods, stops = append(pods, labtest.Pod(t, n, "on-"+n.Name).Host), append(stops, stop)
			}
			s := labtest.Web("web", pods[1])
			s.Ports[0].NodePort = nodePort
			s = b.Put(t, s)
			kept := []path{{pods[0], web(s)}, {pods[0], lab.At(svc.TCP, pods[1].Addrs[0], labtest.EchoPort)}}
			fromNode, fromOutside := []path{{b.Nodes[0].Host, web(s)}}, []path{{b.Router, lab.At(svc.TCP, b.Nodes[0].Addrs[0], nodePort)}}
			all := slices.Concat(kept, fromNode, fromOutside)
			for _, p := range all {
				labtest.Reach(t, p.from, p.to)
			}
			tr, own, outer := startTraffic(t, kept), startTraffic(t, fromNode), startTraffic(t, fromOutside)
			for i, n := range b.Nodes {
				stops[i]()
				labtest.Check(t, errors.Join(n.Stop(), os.Rename(n.Paths.Conflist(), filepath.Join(n.Paths.CNIConfDir, "10-flannel.conflist"))))
				if status := labtest.Start(t, n); status.Engine != tc.engine {
					t.Fatalf("the engine is %s, want %s", status.Engine, tc.engine)
				}
				tr.goesOn(t, n.Name+", from a pod")
				own.goesOn(t, n.Name+", from a node")
				outer.goesOn(t, n.Name+", from outside")
			}
			tr.long.Stop(t, 0)
			tr.short.Stop(t, map[string]int64{"ipvs": 10}[tc.engine])
			for _, p := range all {
				labtest.Ask(t, p.from, p.to)
			}
		})
	}
}

func TestTwillDoesNotFight(t *testing.T) {
	labtest.NeedEngine(t, "nftables")
	t.Parallel()
	b := labtest.EmptyKube(t, lab.Options{})
	n := b.Machine(t)
	canal := filepath.Join(n.Paths.CNIConfDir, "10-canal.conflist")
	labtest.Check(t, errors.Join(os.MkdirAll(n.Paths.CNIConfDir, 0o755),
		os.WriteFile(canal, []byte(`{"name":"k8s-pod-network","cniVersion":"0.3.1","plugins":[{"type":"calico"}]}`), 0o600), n.Start()))
	labtest.Problem(t, n, "10-canal.conflist", "not flannel's")
	if links := labtest.Sh(t, n.Host, "ip -br link"); strings.Contains(links, "flannel") || strings.Contains(links, "cni0") {
		t.Fatalf("twill has changed the node:\n%s", links)
	}

	_, stop := b.Kube.StartKubeProxy(t, n, "nftables")
	labtest.Check(t, os.Remove(canal))
	labtest.Ready(t, n)
	labtest.Problem(t, n, "leaves the services to it")
	client := labtest.Pod(t, n, "client").Host
	s := b.Put(t, labtest.Web("web", labtest.Pod(t, n, "server").Host))
	labtest.Reach(t, client, web(s))
	tr := startTraffic(t, []path{{client, web(s)}})

	stop()
	labtest.Check(t, n.Await(labtest.Context(t), func(s lab.Status) bool { return s.Ready && s.Engine == "nftables" && len(s.Problems) == 0 }))
	tr.goesOn(t, "the end of kube-proxy")
	tr.stop(t, 0)
	if tables := labtest.Sh(t, n.Host, "nft list tables"); strings.Contains(tables, "kube-proxy") {
		t.Errorf("kube-proxy's table is left in:\n%s", tables)
	}
}
