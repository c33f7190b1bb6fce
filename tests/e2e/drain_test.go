package e2e

import (
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"testing"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/internal/linux/netns"
	"twill/svc"
)

func TestDrainedPodsKeepOnlyTheirOpenConnections(t *testing.T) {
	t.Parallel()
	labtest.Engines(t, func(t *testing.T, engine string) {
		t.Parallel()
		b := labtest.New(t, 2, labtest.On(engine, lab.IPv4))
		near, far := b.Nodes[0], b.Nodes[1]
		client, old := labtest.Pod(t, near, "client").Host, labtest.Pod(t, far, "web-old")
		web := lab.At(svc.TCP, b.Put(t, selecting(svc.Selector{"name": "web-*"})).ClusterIPs[0], 80)
		labtest.AwaitServers(t, client, web, "web-old")
		held := labtest.Dial(t, client, web)
		expect := func(names ...string) {
			t.Helper()
			labtest.AwaitServers(t, client, web, names...)
			_, err := held.Ask(0)
			labtest.Check(t, err)
		}
		labtest.Contains(t, labtest.Twill(t, far, "pods", "drain", "web-old"), "web-old (draining)", `"web" has no other ready endpoint`)
		labtest.Contains(t, labtest.Twill(t, near, "pods", "drain", "client"), "no service selects")
		labtest.Pod(t, near, "web-new")
		expect("web-new")
		labtest.Check(t, far.Stop())
		labtest.Start(t, far)
		expect("web-new")
		labtest.Contains(t, labtest.Twill(t, far, "service", "show", "web"), "web-old on node-2, draining")
		labtest.Twill(t, far, "pods", "resume", "web-old")
		expect("web-new", "web-old")
		labtest.Twill(t, near, "service", "update", "web", "--add-endpoint", old.Addrs[0].String()+"=0")
		expect("web-new")
	})
}

// runServer has `twill run` start a pod that ends at once on SIGTERM. The test answers in it.
func runServer(t *testing.T, n *lab.Node, name string) (stop func()) {
	cmd := n.Command("run", "--name", name, "--", "/bin/sh", "-c", "echo $$ $TWILL_POD_IP; exec sleep 1000")
	output, err := cmd.StdoutPipe()
	labtest.Check(t, errors.Join(err, n.Do(cmd.Start)))
	var (
		pid  int
		addr string
	)
	_, err = fmt.Fscan(output, &pid, &addr)
	labtest.Check(t, err)
	pod := &lab.Host{Name: name, Addrs: []netip.Addr{netip.MustParseAddr(addr)}}
	pod.Namespace, err = netns.Of(pid)
	labtest.Check(t, err)
	t.Cleanup(func() { _ = cmd.Process.Kill(); pod.Destroy() })
	labtest.Serve(t, pod, labtest.EchoPort)
	labtest.Twill(t, n, "pods", "label", name, "app=web")
	return func() {
		labtest.Check(t, cmd.Process.Signal(syscall.SIGTERM))
		labtest.Refused(t, cmd.Wait(), "exit status 143")
	}
}

func TestARollingUpdateLosesNoRequest(t *testing.T) {
	labtest.Engines(t, func(t *testing.T, engine string) {
		// A pod has one second to leave, however slow the machine.
		labtest.Costly(t)
		b := labtest.New(t, 2, labtest.On(engine, lab.IPv4))
		client := labtest.Pod(t, b.Nodes[0], "client").Host
		web := lab.At(svc.TCP, b.Put(t, selecting(svc.Selector{"app": "web"})).ClusterIPs[0], 80)
		stop := runServer(t, b.Nodes[1], "web-0")
		labtest.AwaitServers(t, client, web, "web-0")
		load := labtest.StartLoad(client, []svc.Frontend{web}, 500/labtest.Slowdown(), 50)
		defer load.Stop(t, 0)
		for i := 1; i <= 3; i++ {
			old := stop
			stop = runServer(t, b.Nodes[i%2], fmt.Sprint("web-", i))
			labtest.AwaitServers(t, client, web, fmt.Sprint("web-", i-1), fmt.Sprint("web-", i))
			old()
			load.Await(t, 50)
		}
	})
}
