package kubernetes

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/internal/linux/netns"
	"twill/svc"
)

const (
	imageVariable = "TWILL_TEST_IMAGE"
	manifestDir   = "../../manifests/"
	nodePort      = 30080
	hostPort      = 8000
)

var clusterIP = netip.MustParseAddr("10.96.0.80")

// A cluster is the one that tests/kube-lab starts, with twill's image on its nodes.
type cluster struct {
	*testing.T
	dir string
	// outside is the control plane's machine, which is no node.
	outside *lab.Host
	nodes   []*lab.Host
}

func newCluster(t *testing.T) *cluster {
	labtest.KubeProgram(t, "kubelet")
	labtest.NeedEngine(t, "nftables")
	if os.Getenv(imageVariable) == "" {
		labtest.Skip(t, labtest.Kubernetes, imageVariable+" does not name twill's image")
	}
	dir, err := os.MkdirTemp("", "twill-kube-")
	labtest.Check(t, err)
	c := &cluster{T: t, dir: filepath.Join(dir, "lab")}
	t.Cleanup(func() {
		if t.Failed() {
			out, _ := c.try("", "kubectl", "get", "pods", "-A", "-o", "wide")
			t.Log(out)
			for _, n := range []string{"1", "2"} {
				out, _ = c.try("", "node", n, "sh", "-c", "tail -n 25 /var/log/pods/*twill*/*/*.log")
				t.Log(out)
			}
		}
		c.lab("down")
		labtest.Check(t, os.Remove(dir))
	})
	c.lab("up")
	c.lab("import", os.Getenv(imageVariable))
	for n, last := range []int{1, 11, 12} {
		pid, err := os.ReadFile(fmt.Sprintf("%s/%d/unshare.pid", c.dir, n))
		labtest.Check(t, err)
		c.nodes = append(c.nodes, c.enter(fmt.Sprint("node", n), string(pid), fmt.Sprint("192.168.77.", last)))
	}
	c.outside, c.nodes = c.nodes[0], c.nodes[1:]
	return c
}

func (c *cluster) try(input string, args ...string) (string, error) {
	cmd := exec.Command("../kube-lab", args...)
	cmd.Env, cmd.Stdin = append(os.Environ(), "KUBE_LAB="+c.dir), strings.NewReader(input)
	out, err := cmd.CombinedOutput()
	if err != nil {
		err = fmt.Errorf("kube-lab %s: %w: %s", args, err, out)
	}
	return string(out), err
}

func (c *cluster) lab(args ...string) string {
	c.Helper()
	out, err := c.try("", args...)
	labtest.Check(c, err)
	return out
}

// sh runs a script on a node, or with 0 beside the control plane, as the cluster's administrator.
func (c *cluster) sh(node int, script string) string {
	c.Helper()
	return c.lab("node", strconv.Itoa(node), "env", "HOME="+c.dir, "KUBECONFIG="+c.dir+"/pki/admin.conf", "sh", "-ec", script)
}

func (c *cluster) kubectl(args string) string {
	c.Helper()
	return c.sh(0, "kubectl "+args)
}

func (c *cluster) apply(objects string) {
	c.Helper()
	_, err := c.try(objects, "kubectl", "apply", "-f", "-")
	labtest.Check(c, err)
}

// await waits until the ready pods with a label are on some nodes, and there are no others.
func (c *cluster) await(label string, nodes ...string) {
	c.Helper()
	want := ""
	for _, node := range nodes {
		want += node + "=True "
	}
	labtest.Eventually(c, func() error {
		got := c.kubectl("get pods -A --sort-by .spec.nodeName -l " + label +
			` -o jsonpath='{range .items[*]}{.spec.nodeName}{.metadata.deletionTimestamp}={.status.conditions[?(@.type=="Ready")].status} {end}'`)
		if got != want {
			return fmt.Errorf("the pods of %s are %q, want %q", label, got, want)
		}
		return nil
	})
}

func (c *cluster) enter(name, pid, addr string) *lab.Host {
	c.Helper()
	number, err := strconv.Atoi(strings.TrimSpace(pid))
	labtest.Check(c, err)
	ns, err := netns.Of(number)
	labtest.Check(c, err)
	h := &lab.Host{Namespace: ns, Name: name, Addrs: []netip.Addr{netip.MustParseAddr(addr)}}
	c.Cleanup(h.Destroy)
	return h
}

// deploy runs a Deployment with a pod on each of some nodes. The pods only sleep: the test answers
// and asks from inside their namespaces.
func (c *cluster) deploy(name string, port int, nodes ...string) (pods []*lab.Host) {
	c.Helper()
	// The host port keeps two of them off one node.
	c.apply(fmt.Sprintf(`{apiVersion: apps/v1, kind: Deployment, metadata: {name: %[1]s}, spec: {replicas: %[2]d, selector: {matchLabels: {app: %[1]s}},
  template: {metadata: {labels: {app: %[1]s}}, spec: {terminationGracePeriodSeconds: 0, containers: [
    {name: main, image: "localhost/busybox:lab", command: [sleep, infinity], ports: [{containerPort: %[3]d, hostPort: %[4]d}]}]}}}}`, name, len(nodes), labtest.EchoPort, port))
	c.await("app="+name, nodes...)
	listing := c.kubectl("get pods --sort-by .spec.nodeName -l app=" + name + ` -o jsonpath='{range .items[*]}{.metadata.name} {.status.podIP}{"\n"}{end}'`)
	for line := range strings.Lines(listing) {
		pod, addr, _ := strings.Cut(strings.TrimSpace(line), " ")
		environments, _ := filepath.Glob("/proc/[0-9]*/environ") // The pattern is well formed.
		for _, path := range environments {
			if text, _ := os.ReadFile(path); bytes.Contains(text, []byte("HOSTNAME="+pod+"\x00")) {
				pods = append(pods, c.enter(pod, filepath.Base(filepath.Dir(path)), addr))
				labtest.Serve(c, pods[len(pods)-1], labtest.EchoPort)
				break
			}
		}
	}
	if len(pods) != len(nodes) {
		c.Fatalf("found %d of these pods' processes:\n%s", len(pods), listing)
	}
	return pods
}

// A path is a client and what it connects to.
type path struct {
	from *lab.Host
	to   svc.Frontend
}

// workload deploys servers behind a Service and clients, and returns every kind of path once it works.
func (c *cluster) workload() (paths []path) {
	c.Helper()
	c.apply(fmt.Sprintf(`{apiVersion: v1, kind: Service, metadata: {name: web}, spec: {type: NodePort, clusterIP: %s, selector: {app: web},
  ports: [{port: 80, targetPort: %d, nodePort: %d}]}}`, clusterIP, labtest.EchoPort, nodePort))
	servers, clients := c.deploy("web", hostPort, "node1", "node2"), c.deploy("client", hostPort+1, "node1", "node2")
	labtest.Serve(c, c.outside, labtest.EchoPort)
	service := lab.At(svc.TCP, clusterIP, 80)
	for i, node := range c.nodes {
		paths = append(paths,
			path{clients[i], service}, path{servers[i], service}, path{node, service},
			path{clients[i], lab.At(svc.TCP, servers[1-i].Addrs[0], labtest.EchoPort)},
			path{clients[i], lab.At(svc.TCP, c.outside.Addrs[0], labtest.EchoPort)},
			path{c.outside, lab.At(svc.TCP, node.Addrs[0], nodePort)}, path{c.outside, lab.At(svc.TCP, node.Addrs[0], hostPort)})
	}
	for _, p := range paths {
		labtest.Reach(c, p.from, p.to)
	}
	for _, client := range clients {
		names := []string{min(servers[0].Name, servers[1].Name), max(servers[0].Name, servers[1].Name)}
		labtest.AwaitServers(c, client, service, names...)
	}
	return paths
}

// A traffic is long connections on some paths, and a new one every 10 ms.
type traffic struct{ long, short *labtest.Load }

func startTraffic(t *testing.T, paths []path) traffic {
	var conns []*lab.Conn
	for _, p := range paths {
		// Two, since a service has more than one endpoint.
		conns = append(conns, labtest.Dial(t, p.from, p.to), labtest.Dial(t, p.from, p.to))
	}
	turns, broken := make(chan int, len(conns)), make([]error, len(conns))
	for i := range conns {
		conns[i].SetPatience(labtest.Patience() / 2) // So that one which hangs fails before the wait for it does.
		turns <- i
	}
	rate := max(100/labtest.Slowdown(), 10)
	tr := traffic{
		long: labtest.Repeat(2*rate, len(conns), func(int) error {
			i := <-turns
			defer func() { turns <- i }()
			if broken[i] == nil {
				_, broken[i] = conns[i].Ask(2000)
			}
			return paths[i/2].blame(broken[i])
		}),
		short: labtest.Repeat(rate, 1000, func(n int) error {
			p := paths[n%len(paths)]
			_, err := p.from.Ask(p.to, labtest.Patience())
			return p.blame(err)
		}),
	}
	t.Cleanup(func() { tr.stop(t, 1<<62) })
	return tr
}

func (p path) blame(err error) error {
	if err != nil {
		err = errors.Join(fmt.Errorf("from %s to %s", p.from.Name, p.to), err)
	}
	return err
}

// goesOn returns once every path has been used again.
func (tr traffic) goesOn(t *testing.T, after string) {
	t.Helper()
	tr.long.Await(t, 100/labtest.Slowdown())
	tr.short.Await(t, 50/labtest.Slowdown())
	t.Logf("after %s: %d of %d new connections failed, the slowest took %s; %d of %d requests on long ones failed, the slowest took %s", after,
		tr.short.Failed.Load(), tr.short.Done.Load(), tr.short.Slowest(), tr.long.Failed.Load(), tr.long.Done.Load(), tr.long.Slowest())
}

func (tr traffic) stop(t *testing.T, mayFail int64) {
	t.Helper()
	tr.short.Stop(t, mayFail)
	tr.long.Stop(t, mayFail)
}
