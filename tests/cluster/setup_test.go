package cluster

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"twill/internal/control/cluster"
	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/internal/node/statefile"
	"twill/svc"
)

func TestInitJoinAndAServiceByName(t *testing.T) {
	for _, stack := range []lab.Stack{lab.IPv4, lab.IPv6} {
		t.Run(string(stack), func(t *testing.T) {
			b := newBed(t, stack)
			first, token := b.first(t)
			second, third := b.join(t, token), b.join(t, token)
			labtest.Pod(t, first, "web-a")
			labtest.Pod(t, second, "web-b")
			client := labtest.Pod(t, third, "client")
			createWeb(t, first, "web")
			addr := labtest.Resolve(t, client.Host, labtest.Ready(t, third).DNS.Servers[0], "web.cluster.local")[0]
			labtest.AwaitServers(t, client.Host, lab.At(svc.TCP, addr, 80), "web-a", "web-b")
			labtest.Contains(t, labtest.Twill(t, first, "node", "list"), "node-1  server", "node-3  worker", "connected")

			secret := strings.Split(token, "-")[2]
			if strings.Count(first.Log()+second.Log(), secret) != 1 || strings.Contains(labtest.Twill(t, first, "backup", "-"), secret) {
				t.Error("the token's secret is in a log or the store")
			}
			for n, want := range map[*lab.Node]int{first: 3, second: 1} {
				if got := privateFiles(t, n); got != want {
					t.Errorf("%s has %d files with keys, want %d", n.Name, got, want)
				}
			}
		})
	}
}

func TestInitWithWireGuard(t *testing.T) {
	labtest.NeedTUN(t)
	b := newBed(t, lab.IPv4)
	first, token := b.first(t, "--backend", "wireguard")
	second := b.join(t, token)
	labtest.ReachPod(t, labtest.Pod(t, first, "a").Host, labtest.Pod(t, second, "b").Host)
	if backend := labtest.Ready(t, second).Backend; backend != "wireguard" {
		t.Errorf("the second node runs %s", backend)
	}
	refused(t, first, "network set --fast-path", "is for vxlan")

	labtest.Check(t, errors.Join(second.Stop(), os.WriteFile(second.Paths.FlannelKey(), nil, 0o600)))
	if labtest.Twill(t, second, "reset", "--force"); statefile.Exists(second.Paths.FlannelKey()) {
		t.Error("a reset has left flanneld's key, which the next start would adopt")
	}
}

// privateFiles counts the files that hold a key, each of which only its owner may read.
func privateFiles(t *testing.T, n *lab.Node) (count int) {
	t.Helper()
	labtest.Check(t, filepath.WalkDir(n.Paths.StateDir, func(path string, entry fs.DirEntry, _ error) error {
		if text, _ := os.ReadFile(path); strings.Contains(string(text), "PRIVATE KEY") {
			if info, err := entry.Info(); err != nil || info.Mode().Perm() != 0o600 {
				return errors.Join(fmt.Errorf("others may read %s", path), err)
			}
			count++
		}
		return nil
	}))
	return count
}

func TestInitKeepsClearOfRoutes(t *testing.T) {
	b := newBed(t, lab.IPv4)
	n := b.Machine(t)
	labtest.Sh(t, n.Host, "ip route add 10.244.0.0/15 via 192.0.2.254")
	labtest.Sh(t, n.Host, "ip route add 10.96.7.0/24 via 192.0.2.254 table 9")
	refused(t, n, "init --foreground --network 10.245.0.0/16", "collides", "10.244.0.0/15 on eth0", "such as 10.246.0.0/16")
	refused(t, n, "init --foreground --service-network 192.0.2.0/25", "--service-network", "collides")
	refused(t, n, "init --foreground --network fd00::/56", "has no such address")
	refused(t, n, "init", "--foreground")
	if statefile.Exists(n.Paths.StateDir) {
		t.Fatal("a refused init has left files")
	}
	before := up(t, n, "init", "--services", "userspace", "--zone", "a: #b")
	labtest.Contains(t, labtest.Twill(t, n, "network", "show"), "10.246.0.0/16", "10.97.0.0/16")

	labtest.Contains(t, labtest.Twill(t, n, "init", "--foreground"), "twill join twill1-")
	refused(t, n, "init --foreground --network 172.20.0.0/16", "the cluster exists", "network set")
	labtest.Check(t, n.Stop())
	if after := up(t, n, "init"); after.ID != before.ID || after.Subnets[0] != before.Subnets[0] || after.Engine != "userspace" {
		t.Errorf("a second init has changed %+v to %+v", before, after)
	}
}

// TestInterrupted kills each command ever later, until it has had the time to finish.
func TestInterrupted(t *testing.T) {
	b := newBed(t, lab.IPv4)
	persist := func(n *lab.Node, args ...string) {
		for pause := 10 * time.Millisecond; pause < labtest.Scaled(600*time.Millisecond); pause += pause / 4 {
			launch(t, n, args...)
			time.Sleep(pause)
			n.Kill()
		}
		up(t, n, args...)
	}
	first := b.Machine(t)
	persist(first, "init")
	persist(b.Machine(t), "join", newToken(t, first))
	third := b.Machine(t)
	persist(third, "join", "--server", newToken(t, first, "--role", "server"))
	awaitLog(t, third, "The cluster has 2 servers")
	labtest.Check(t, b.AwaitMesh(labtest.Context(t)))
	if nodes := parse[[]cluster.Node](t, eventuallyTwill(t, first, "node list -o json")); len(nodes) != 3 {
		t.Errorf("the cluster has %+v", nodes)
	}
}

func TestCertificatesRenewThemselves(t *testing.T) {
	b := newBed(t, lab.IPv4)
	life := labtest.Scaled(10 * time.Second)
	first, token := b.first(t, "--certificate-ttl", life.String())
	worker := b.join(t, token)
	credential, err := cluster.LoadCredential(worker.Paths.StateDir)
	labtest.Check(t, err)
	time.Sleep(time.Until(credential.Cert.NotAfter))
	labtest.Pod(t, worker, "web-a")
	labtest.AwaitServers(t, first.Host, createWeb(t, first, "web"), "web-a")

	// A node that was off until its certificate ended comes back by a token, as the same node.
	// A server needs none.
	before := labtest.Ready(t, worker)
	worker.Kill()
	first.Kill()
	time.Sleep(life + time.Second)
	up(t, first, "init")
	eventuallyTwill(t, first, "token list")
	labtest.Check(t, worker.StartProcess(worker.Command("daemon")))
	labtest.Problem(t, worker, "certificate expired", "twill join")
	labtest.Twill(t, worker, "join", "--foreground", token)
	labtest.Check(t, worker.Await(labtest.Context(t), func(s lab.Status) bool { return len(s.Problems) == 0 && s.ID == before.ID }))
}

func TestOnTheOperatorsEtcd(t *testing.T) {
	t.Parallel()
	b := bed{labtest.Empty(t, lab.Options{})}
	etcd := "--etcd-endpoints=" + b.EtcdURL().String()
	first, second := b.Machine(t), b.Machine(t)
	refused(t, first, "init --foreground "+etcd+" --network 172.20.0.0/16", "the cluster exists")
	up(t, first, "init", etcd, "--etcd-prefix", "/other", "--network", "172.20.0.0/16")
	up(t, second, "init", etcd, "--etcd-prefix", "/other")
	labtest.Pod(t, second, "web-a")
	web := createWeb(t, first, "web")
	labtest.AwaitServers(t, first.Host, web, "web-a")
	refused(t, first, "token create", "own servers")

	file := filepath.Join(t.TempDir(), "backup")
	labtest.Twill(t, first, "backup", file)
	labtest.Twill(t, first, "service", "delete", "web")
	refused(t, first, "restore "+file+" "+etcd+" --etcd-prefix /other", "--force")
	labtest.Twill(t, first, "restore", file, etcd, "--etcd-prefix", "/other", "--force")
	labtest.AwaitServers(t, first.Host, web, "web-a")

	refused(t, first, "node remove node-2 --force", "is running")
	labtest.Check(t, second.Stop())
	labtest.Twill(t, first, "node", "remove", "node-2")
	labtest.Check(t, first.Await(labtest.Context(t), func(s lab.Status) bool { return s.Peers == 0 }))
	labtest.AwaitServers(t, first.Host, web)
}

func TestReset(t *testing.T) {
	b := newBed(t, lab.IPv4)
	first, token := b.first(t)
	worker := b.join(t, token)
	labtest.Check(t, worker.Stop())
	labtest.Twill(t, worker, "reset")
	if nodes := subnets(t, first); len(nodes) != 1 {
		t.Errorf("after a worker's reset the cluster has %v", nodes)
	}
	up(t, worker, "join", token)
	labtest.Check(t, errors.Join(worker.Stop(), first.Stop()))
	refused(t, worker, "reset", "no server did as asked", "--force")
	refused(t, first, "reset", "last server", "--force")
	for _, n := range b.Nodes {
		if labtest.Twill(t, n, "reset", "--force"); statefile.Exists(n.Paths.StateDir) {
			t.Errorf("%s has kept its state folder", n.Name)
		}
	}
}
