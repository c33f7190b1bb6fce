package cni

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	gocni "github.com/containerd/go-cni"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/internal/node/podrun"
	"twill/svc"
)

// containerd 2 asks this library's Status for the Node's NetworkReady condition, and its Check for each pod.
func TestContainerdsLibraryFindsTheNetworkReadyWhileTheDaemonIsAway(t *testing.T) {
	n := newNode(t, lab.Dual, 24)
	runtime, err := gocni.New(gocni.WithPluginDir([]string{n.Paths.CNIBinDir}), gocni.WithConfListFile(n.Paths.Conflist()))
	labtest.Check(t, err)
	// Its cache is the machine's own folder, so only the calls that leave nothing there are made through it.
	status := func() error { return n.Do(runtime.Status) }
	pod := labtest.Pod(t, n.Node, "stays")
	well := func() {
		t.Helper()
		labtest.Check(t, errors.Join(status(), pod.Check(labtest.Context(t))))
	}
	well()
	labtest.Check(t, n.Stop())
	well()
	labtest.Sh(t, n.Host, "truncate -s 5 "+strings.Join(must(filepath.Glob(n.Paths.StateDir+"/pods/*")), " "))
	well()
	labtest.Check(t, n.Start())
	for range 10 {
		well()
	}

	labtest.Check(t, n.Reboot(1))
	labtest.Refused(t, status(), "twill cannot start pods")
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func TestGCTouchesOnlyItsOwnNetworkAndRuntime(t *testing.T) {
	n := newNode(t, lab.IPv4, 24)
	for _, c := range []call{
		{id: "crio", runtime: "crio", args: "K8S_POD_NAMESPACE=shop;K8S_POD_NAME=web;K8S_POD_UID=1"},
		{id: "crio-second", runtime: "crio", network: "second"},
		{id: "containerd", runtime: "containerd"},
		{id: "podman", args: "K8S_POD_NAMESPACE=db;K8S_POD_NAME=db"},
	} {
		c.command, c.netns = "ADD", n.sandbox(c.id).Path()
		n.must(c)
	}
	labtest.Pod(t, n.Node, "by-twill-run")
	const noneValid = `"cni.dev/valid-attachments":[],`
	for _, gc := range []struct {
		runtime, network string
		left             int
	}{
		{"crio", "other", 5},
		{"", "", 5},
		{"crio", "", 4},
		{"crio", "second", 3},
		{"containerd", "", 2},
	} {
		n.must(call{command: "GC", runtime: gc.runtime, network: gc.network, fields: noneValid})
		n.holds(gc.left, gc.left)
	}
}

func TestTheNewHolderOfAnAddressIsReachedAtOnce(t *testing.T) {
	n := newNode(t, lab.Dual, 24)
	client, first := labtest.Pod(t, n.Node, "client"), labtest.Pod(t, n.Node, "first")
	labtest.ReachPod(t, client.Host, first.Host)
	labtest.Check(t, first.Remove(labtest.Context(t)))
	second := labtest.PodOf(t, n.Node, podrun.Spec{Name: "second", Addrs: first.Addrs})
	for _, addr := range second.Addrs {
		// One datagram, and far less time than a stale entry lasts.
		if answer, err := client.Ask(lab.At(svc.UDP, addr, labtest.EchoPort), labtest.Scaled(2*time.Second)); answer.Server != "second" {
			t.Errorf("%s: %+v, %v", addr, answer, err)
		}
	}
}

func TestAPodWithAnotherDefaultRouteReachesServices(t *testing.T) {
	t.Parallel()
	labtest.Engines(t, func(t *testing.T, engine string) {
		t.Parallel()
		b := labtest.New(t, 1, labtest.On(engine, lab.Dual))
		client, server := labtest.Pod(t, b.Nodes[0], "client"), labtest.Pod(t, b.Nodes[0], "server")
		labtest.Script(t, client.Host, b.Nodes[0], `ip link add net1 up type veth peer name net2; ip link set net2 up
			ip route replace default dev net1; ip -6 route replace default dev net1`)
		for _, addr := range b.Apply(t, labtest.Web("web", server.Host)).ClusterIPs {
			labtest.AwaitServers(t, client.Host, lab.At(svc.TCP, addr, 80), "server")
		}
	})
}

func TestAChainedPluginThatTheDaemonCannotRun(t *testing.T) {
	n := newNode(t, lab.IPv4, 24)
	// So it is in a container that lacks the plugin's loader.
	plugin, config := filepath.Join(n.Paths.CNIBinDir, "foreign"), filepath.Join(t.TempDir(), "twill.yaml")
	labtest.Check(t, os.WriteFile(plugin, []byte("#!/no/such/loader\n"), 0o755))
	labtest.Check(t, os.WriteFile(config, []byte("cni-chain:\n  - {type: foreign, capabilities: {bandwidth: true}}\n"), 0o644))
	n.Flags = []string{"--config", config}
	labtest.Check(t, n.Stop())
	labtest.Start(t, n.Node)
	list := strings.Join(strings.Fields(string(must(os.ReadFile(n.Paths.Conflist())))), "")
	labtest.Contains(t, list, `"cniVersion":"0.4.0"`, fmt.Sprintf(`{"capabilities":{"bandwidth":true},"type":%q}`, "foreign"))
}
