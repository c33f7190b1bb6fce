// Package cni calls the CNI binary as a runtime does, on a node with a real daemon.
package cni

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/containernetworking/cni/pkg/types/create"
	clientv3 "go.etcd.io/etcd/client/v3"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/internal/linux/bridge"
	"twill/internal/linux/kernel"
	"twill/internal/node/layout"
	"twill/internal/node/podrun"
)

func TestMain(m *testing.M) { labtest.Main(m) }

type node struct {
	*testing.T
	*lab.Node
	bed *labtest.Bed
}

// newNode starts a node whose subnets are 10.244.1.0/bits and, in dual stack, fd00:10:244:1::/64.
func newNode(t *testing.T, stack lab.Stack, bits int) *node {
	t.Helper()
	t.Parallel()
	b := labtest.Empty(t, lab.Options{Stack: stack})
	config := strings.Replace(string(b.NetworkConfig()), "{", fmt.Sprintf(`{"SubnetLen":%d,"SubnetMin":"10.244.1.0",`, bits), 1)
	_, err := b.Store.Txn(labtest.Context(t), nil, clientv3.OpPut(b.Store.Keys.Config(), config))
	labtest.Check(t, err)
	n := &node{t, b.Machine(t), b}
	labtest.Start(t, n.Node)
	return n
}

// A call is one run of the plugin.
type call struct {
	command, id, netns string
	version            string
	// fields are added to the config, and args is CNI_ARGS.
	fields, args string
	// network is the config's name, and runtime that of the process which starts the plugin.
	network, runtime string
}

func (n *node) command(c call) *exec.Cmd {
	cmd := exec.Command(filepath.Join(labtest.Bin(), layout.CNIPlugin))
	if c.runtime != "" {
		const script = `printf %s "$1" >/proc/$$/comm; "$2"; exit $?`
		cmd = exec.Command(labtest.Tool(n.T, "sh"), "-c", script, "sh", c.runtime, cmd.Path)
	}
	cmd.Env = []string{"CNI_COMMAND=" + c.command, "CNI_CONTAINERID=" + c.id, "CNI_NETNS=" + c.netns, "CNI_IFNAME=eth0", "CNI_PATH=/none", "CNI_ARGS=" + c.args}
	if c.version == "" {
		c.version = "1.1.0"
	}
	cmd.Stdin = strings.NewReader(fmt.Sprintf(`{%s"cniVersion":%q,"name":%q,"type":"twill-cni","runDir":%q,"stateDir":%q,"dataDir":%q}`,
		c.fields, c.version, cmp.Or(c.network, layout.CNINetwork), n.Paths.RunDir, n.Paths.StateDir, n.Paths.CNIDataDir))
	return cmd
}

// try returns the plugin's output, or its error.
func (n *node) try(c call) ([]byte, *types.Error) {
	n.Helper()
	var out bytes.Buffer
	cmd := n.command(c)
	cmd.Stdout = &out
	if n.Do(cmd.Run) == nil {
		return out.Bytes(), nil
	}
	failure := new(types.Error)
	if err := json.Unmarshal(out.Bytes(), failure); err != nil {
		failure.Msg = fmt.Sprintf("not a CNI error: %q", out.String())
	}
	return nil, failure
}

func (n *node) must(c call) []byte {
	n.Helper()
	out, failure := n.try(c)
	if failure != nil {
		n.Fatalf("%s of %s: %v", c.command, c.id, failure)
	}
	return out
}

func (n *node) fails(c call, code uint, text string) {
	n.Helper()
	if _, failure := n.try(c); failure == nil || failure.Code != code || !strings.Contains(failure.Msg, text) {
		n.Fatalf("%s of %s: %#v, want code %d with %q", c.command, c.id, failure, code, text)
	}
}

// sandbox returns a namespace for a pod.
func (n *node) sandbox(name string) *lab.Host {
	n.Helper()
	h, err := lab.NewHost(name)
	labtest.Check(n.T, err)
	n.Cleanup(h.Destroy)
	return h
}

func (n *node) add(id string) *lab.Host {
	n.Helper()
	h := n.sandbox(id)
	h.Addrs = addresses(n.T, "1.1.0", n.must(call{command: "ADD", id: id, netns: h.Path()}))
	return h
}

func addresses(t testing.TB, version string, out []byte) (addrs []netip.Addr) {
	t.Helper()
	answer, err := create.Create(version, out)
	labtest.Check(t, err)
	result, err := current.NewResultFromResult(answer)
	labtest.Check(t, err)
	for _, ip := range result.IPs {
		addrs = append(addrs, kernel.Addr(ip.Address.IP))
	}
	return addrs
}

func (n *node) addressDir() string { return filepath.Join(n.Paths.CNIDataDir, "networks", "cbr0") }

// holds fails unless the node has the veths, records and address files of exactly some pods.
func (n *node) holds(pods, addrs int) {
	n.Helper()
	count := func(pattern string) int {
		found, err := filepath.Glob(pattern)
		labtest.Check(n.T, err)
		return len(found)
	}
	var links []net.Interface
	labtest.Check(n.T, n.Do(func() (err error) { links, err = net.Interfaces(); return err }))
	veths := len(slices.DeleteFunc(links, func(l net.Interface) bool { return !strings.HasPrefix(l.Name, "veth") }))
	records, files := count(n.Paths.StateDir+"/pods/*"), count(n.addressDir()+"/[1f]*")
	if veths != pods || records != pods || files != addrs {
		n.Fatalf("%d veths, %d records and %d address files; want %d, %d and %d", veths, records, files, pods, pods, addrs)
	}
}

func TestEveryVersion(t *testing.T) {
	n := newNode(t, lab.Dual, 24)
	labtest.Contains(t, string(n.must(call{command: "VERSION"})), `["0.3.0","0.3.1","0.4.0","1.0.0","1.1.0"]`)
	for _, version := range layout.CNIVersions() {
		pod := n.sandbox(version)
		c := call{command: "ADD", id: "pod", netns: pod.Path(), version: version}
		out := n.must(c)
		labtest.Contains(t, string(out), `"cniVersion": "`+version, `"name": "cni0"`, `"sandbox": "`+pod.Path(), `"dst": "0.0.0.0/0"`, `"dst": "fd00:10:244::/56"`)
		pod.Addrs = addresses(t, version, out)
		labtest.Serve(t, pod, labtest.EchoPort)
		labtest.ReachPod(t, n.Host, pod)
		if content, err := os.ReadFile(filepath.Join(n.addressDir(), pod.Addrs[1].String())); string(content) != "pod\r\neth0" {
			t.Errorf("the address file holds %q, %v", content, err)
		}
		n.fails(c, types.ErrInternal, "already has the interface")
		if c.command, c.fields = "CHECK", `"prevResult":`+string(out)+","; version >= "0.4.0" {
			n.must(c)
		}
		c.command = "DEL"
		n.must(c)
		n.must(c)
		n.holds(0, 0)
	}
	n.fails(call{command: "ADD", id: "old", netns: n.sandbox("old").Path(), version: "0.2.0"}, types.ErrIncompatibleCNIVersion, "incompatible")
}

func TestCheckFindsDamage(t *testing.T) {
	n := newNode(t, lab.IPv4, 24)
	for damage, finding := range map[string]string{
		"ip route delete default": "lacks its route", "ip address flush dev eth0": "lacks the address", "ip link set eth0 down": "is down", "ip link delete eth0": "is missing",
	} {
		pod := labtest.Pod(t, n.Node, "pod")
		labtest.Check(t, pod.Check(labtest.Context(t)))
		labtest.Sh(t, pod.Host, damage)
		labtest.Refused(t, pod.Check(labtest.Context(t)), finding)
	}
}

func TestRequests(t *testing.T) {
	n := newNode(t, lab.Dual, 24)
	for i, c := range []call{
		{fields: `"runtimeConfig":{"ips":["10.244.1.50/24"],"mac":"02:00:00:00:00:50"},"args":{"cni":{"mac":"02:00:00:00:00:01"}},`},
		{fields: `"args":{"cni":{"ips":["10.244.1.51"],"mac":"02:00:00:00:00:51"}},`},
		{args: "OTHER=1;IP=10.244.1.52,fd00:10:244:1::52;MAC=02:00:00:00:00:52"},
	} {
		pod := n.sandbox("pod")
		c.command, c.id, c.netns = "ADD", fmt.Sprint("pod", i), pod.Path()
		n.must(c)
		labtest.Contains(t, labtest.Sh(t, pod, "ip address show eth0"), fmt.Sprintf("10.244.1.5%d/24", i), fmt.Sprintf("02:00:00:00:00:5%d", i), "mtu 1430")
	}
	c := call{command: "ADD", id: "bad", netns: n.sandbox("bad").Path()}
	for args, refusal := range map[string]string{"IP=10.244.1.50": `belongs to container "pod0"`, "IP=10.244.2.5": "outside", "IP=10.244.1.1": "not one for pods", "IP=10.244.1.7,10.244.1.8": "one address of each"} {
		c.args = args
		n.fails(c, types.ErrInternal, refusal)
	}
	for _, c.args = range []string{"IP=ten", "MAC=ff:ff:ff:ff:ff:ff"} {
		n.fails(c, types.ErrInvalidNetworkConfig, "the requested")
	}
	n.fails(call{command: "ADD", id: "self", netns: n.Path()}, types.ErrInvalidNetNS, "node's own")
	n.fails(call{command: "ADD", id: "lost", netns: "/none"}, types.ErrInvalidNetNS, "namespace")

	// A second container in a namespace that has its eth0 fails, and its DEL spares the first.
	shared := n.add("first")
	n.fails(call{command: "ADD", id: "second", netns: shared.Path()}, types.ErrInternal, "already has an interface")
	n.must(call{command: "DEL", id: "second", netns: shared.Path()})
	n.holds(4, 8)
}

func TestParallelCalls(t *testing.T) {
	n := newNode(t, lab.Dual, 24)
	const count = 100
	all := func(command string, use func(out []byte)) {
		var (
			wg sync.WaitGroup
			mu sync.Mutex
		)
		for i := range count {
			c := call{command: command, id: fmt.Sprint("pod", i)}
			if command == "ADD" {
				c.netns = n.sandbox(c.id).Path()
			}
			wg.Go(func() {
				out, failure := n.try(c)
				mu.Lock()
				defer mu.Unlock()
				if failure != nil {
					t.Errorf("%s: %v", command, failure)
				} else {
					use(out)
				}
			})
		}
		wg.Wait()
	}
	distinct := map[netip.Addr]bool{}
	all("ADD", func(out []byte) {
		for _, addr := range addresses(t, "1.1.0", out) {
			distinct[addr] = true
		}
	})
	if len(distinct) != 2*count {
		t.Errorf("%d distinct addresses, want %d of each family", len(distinct), count)
	}
	n.holds(count, 2*count)
	all("DEL", func([]byte) {})
	n.holds(0, 0)
}

func TestWithoutTheDaemon(t *testing.T) {
	n := newNode(t, lab.IPv4, 24)
	n.add("running")
	n.must(call{command: "STATUS"})
	n.Kill()
	c := call{command: "ADD", id: "new", netns: n.sandbox("new").Path()}
	n.fails(c, types.ErrTryAgainLater, "daemon is not running")
	n.must(call{command: "STATUS"})
	n.must(call{command: "DEL", id: "running"})
	n.holds(0, 0)

	n.Flags = []string{"--iface", "eth9"}
	labtest.Check(t, n.Start())
	labtest.Problem(t, n.Node, "--iface")
	n.fails(c, types.ErrTryAgainLater, "no interface with an address matches")
	n.must(call{command: "STATUS"})

	labtest.Check(t, errors.Join(n.Reboot(1), n.Start()))
	labtest.Problem(t, n.Node, "--iface")
	n.fails(call{command: "STATUS"}, types.ErrPluginNotAvailable, "no interface with an address matches")
}

func TestDeadPodsGiveTheirAddressesBack(t *testing.T) {
	n := newNode(t, lab.IPv4, 28)
	const room = 13
	fill := func(prefix string, count int) (pods []*lab.Host) {
		for i := range count {
			pods = append(pods, n.add(fmt.Sprint(prefix, i)))
		}
		n.fails(call{command: "ADD", id: "extra", netns: n.sandbox("extra").Path()}, types.ErrInternal, "no pod address is free")
		n.must(call{command: "STATUS"})
		n.holds(room, room)
		return pods
	}
	fill("before", room)
	labtest.Check(t, n.Reboot(1))
	// As flannel's plugin leaves one.
	labtest.Check(t, os.WriteFile(filepath.Join(n.addressDir(), "10.244.1.2"), []byte("theirs\r\neth0"), 0o600))
	labtest.Start(t, n.Node)
	pods := fill("after", room)

	pods[4].Destroy()
	labtest.Eventually(t, func() error {
		return n.Do(func() error {
			if ports, err := bridge.Ports(); len(ports) == room {
				return errors.Join(errors.New("the dead pod's veth is still there"), err)
			}
			return nil
		})
	})
	if got := fill("last", 1)[0].Addrs[0]; got != pods[4].Addrs[0] {
		t.Errorf("the new pod has %s, want the dead one's %s", got, pods[4].Addrs[0])
	}
}

// TestKilledAdd kills the plugin later and later into an ADD, until one has finished first.
func TestKilledAdd(t *testing.T) {
	n := newNode(t, lab.Dual, 29)
	// The moment in which a record is half written is too short to be hit on purpose.
	labtest.Check(t, errors.Join(os.MkdirAll(n.Paths.StateDir+"/pods", 0o755), os.WriteFile(n.Paths.StateDir+"/pods/.veth0.json.1.tmp", nil, 0o600)))
	for delay, finished := time.Duration(0), false; !finished; delay += labtest.Scaled(50*time.Microsecond) + delay/50 {
		pod := n.sandbox("pod")
		c := call{command: "ADD", id: fmt.Sprint("pod", delay.Nanoseconds()), netns: pod.Path()}
		cmd := n.command(c)
		labtest.Check(t, n.Do(cmd.Start))
		time.Sleep(delay)
		_ = cmd.Process.Kill() // It may have ended.
		finished = cmd.Wait() == nil
		// A runtime may try again, or give up with a DEL.
		if delay/time.Microsecond%2 == 0 {
			if _, failure := n.try(c); failure != nil && !strings.Contains(failure.Msg, "DEL it first") {
				t.Fatalf("an ADD after one that was killed at %s: %v", delay, failure)
			}
			n.holds(1, 2)
		}
		c.command = "DEL"
		n.must(c)
		n.holds(0, 0)
	}
}

func TestGC(t *testing.T) {
	n := newNode(t, lab.IPv4, 24)
	kept := n.add("kept")
	n.add("forgotten")
	for addr, holder := range map[string]string{"10.244.1.100": "theirs\r\neth0", "10.244.1.101": "oldest", "10.244.1.102": "lost\r\neth0"} {
		labtest.Check(t, os.WriteFile(filepath.Join(n.addressDir(), addr), []byte(holder), 0o600))
	}
	valid := `{"containerID":"kept","ifname":"eth0"},{"containerID":"theirs","ifname":"eth0"},{"containerID":"oldest","ifname":"eth0"}`
	n.must(call{command: "GC", fields: `"cni.dev/valid-attachments":[` + valid + `],`})
	n.holds(1, 3)
	labtest.Serve(t, kept, labtest.EchoPort)
	labtest.ReachPod(t, n.Host, kept)
	n.must(call{command: "DEL", id: "theirs"})
	n.holds(1, 2)
}

func TestChainedPlugins(t *testing.T) {
	n := newNode(t, lab.IPv4, 24)
	labtest.NeedRoot(t)
	n.Flags = []string{
		"--cni-chain", `{"type":"tuning","sysctl":{"net.core.somaxconn":"77"}}`,
		"--cni-chain", `{"type":"bandwidth","ingressRate":8000000,"ingressBurst":800000}`,
	}
	labtest.Check(t, errors.Join(n.Stop(), n.Start()))
	labtest.Problem(t, n.Node, `the chained plugin "tuning"`)
	for _, name := range []string{"tuning", "bandwidth"} {
		labtest.Check(t, os.Symlink(labtest.Plugin(t, name), filepath.Join(n.Paths.CNIBinDir, name)))
	}
	labtest.Ready(t, n.Node)
	pod, err := n.AddPod(labtest.Context(t), podrun.Spec{Name: "shaped"})
	if err != nil && strings.Contains(err.Error(), "qdisc") {
		labtest.Skip(t, labtest.Modules, "the kernel cannot shape traffic")
	}
	labtest.Check(t, err)
	labtest.Serve(t, pod.Host, labtest.EchoPort)
	labtest.ReachPod(t, n.Host, pod.Host)
	labtest.Contains(t, labtest.Sh(t, pod.Host, "sysctl net.core.somaxconn")+labtest.Sh(t, n.Host, "tc qdisc"), "= 77", "rate 8Mbit")
	labtest.Check(t, pod.Remove(labtest.Context(t)))
	n.holds(0, 0)
}

func TestLoopbackStandIn(t *testing.T) {
	n := newNode(t, lab.IPv4, 24)
	pod := n.sandbox("pod")
	labtest.Sh(t, pod, "ip link set lo down")
	cmd := n.command(call{command: "ADD", id: "pod", netns: pod.Path()})
	cmd.Path = filepath.Join(n.Paths.CNIBinDir, "loopback")
	cmd.Args[0] = cmd.Path
	_, err := n.Node.Run(cmd)
	labtest.Check(t, err)
	labtest.Contains(t, labtest.Sh(t, pod, "ip -brief address"), "127.0.0.1")
	n.holds(0, 0)
}

// Addresses are in host-local's format and under its lock, so the two can share a subnet.
func TestBesideHostLocal(t *testing.T) {
	n := newNode(t, lab.IPv4, 24)
	hostLocal := func(command, id string) string {
		cmd := n.command(call{command: command, id: id, netns: n.sandbox(id).Path(), version: "1.0.0",
			fields: fmt.Sprintf(`"ipam":{"subnet":"10.244.1.0/24","dataDir":%q},`, filepath.Dir(n.addressDir()))})
		cmd.Path = labtest.Plugin(t, "host-local")
		out, err := n.Node.Run(cmd)
		labtest.Check(t, err)
		return out
	}
	n.add("ours")
	labtest.Contains(t, hostLocal("ADD", "theirs"), "10.244.1.3/24")
	if got := n.add("next").Addrs[0].String(); got != "10.244.1.4" {
		t.Errorf("the next address is %s", got)
	}
	hostLocal("DEL", "ours")
	n.holds(2, 2)
}
