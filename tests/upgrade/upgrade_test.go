package upgrade

import (
	"encoding/json"
	"fmt"
	"math"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/internal/node/podrun"
	"twill/internal/node/pods"
	"twill/svc"
)

const hostPort = 8000

// A member is a machine with a pod that stays throughout, and a service that picks that pod.
type member struct {
	*lab.Node
	// bin is the folder of the binaries that it has.
	bin string
	// boot is the command that runs it.
	boot    []string
	pod     *lab.Host
	service svc.Service
	// spare is a pod that the release made, and its successor deletes.
	spare *lab.Pod
}

func (m *member) command(args ...string) *exec.Cmd {
	cmd := m.Command(args...)
	cmd.Path = filepath.Join(m.bin, "twill")
	return cmd
}

// twill repeats a command, since it may meet an election.
func (m *member) twill(t *testing.T, line string) (out string) {
	t.Helper()
	labtest.Eventually(t, func() (err error) {
		out, err = m.Run(m.command(strings.Fields(line)...))
		return err
	})
	return out
}

func (m *member) start(t *testing.T) lab.Status {
	t.Helper()
	labtest.Check(t, m.StartProcess(m.command(m.boot...)))
	return labtest.Ready(t, m.Node)
}

// applyService makes a service over the pods that a pattern picks.
func (m *member) applyService(t *testing.T, name, pattern string) (s svc.Service) {
	t.Helper()
	const form = `{name: %s, selector: {name: %q}, ports: ["80:8080/tcp", "80:8080/udp"]}`
	labtest.Eventually(t, func() error {
		cmd := m.command("apply", "-f", "-")
		cmd.Stdin = strings.NewReader(fmt.Sprintf(form, name, pattern))
		_, err := m.Run(cmd)
		return err
	})
	labtest.Check(t, json.Unmarshal([]byte(m.twill(t, "service show -o json "+name)), &s))
	return s
}

type cluster struct {
	*labtest.Bed
	servers, workers, all []*member
}

// releasedCluster has three servers and two workers, all made by the release's own commands.
func releasedCluster(t *testing.T, engine string) *cluster {
	c := &cluster{Bed: labtest.Empty(t, lab.Options{})}
	c.StopEtcd()
	add := func(boot ...string) *member {
		m := &member{Node: c.Machine(t), bin: releasedBin, boot: append(boot, "--foreground", "--services", engine)}
		if got := m.start(t).Version; got != released {
			t.Fatalf("%s runs %q, want the release", m.Name, got)
		}
		c.all = append(c.all, m)
		return m
	}
	first := add("init")
	token := func(role string) string {
		return regexp.MustCompile(`twill1-\S+`).FindString(first.twill(t, "token create --role "+role))
	}
	c.servers = []*member{first}
	for range 2 {
		m := add("join", "--server", token("server"))
		labtest.Eventually(t, func() error {
			if !strings.Contains(m.Log(), "The cluster has") {
				return fmt.Errorf("%s has no vote yet", m.Name)
			}
			return nil
		})
		c.servers = append(c.servers, m)
	}
	c.workers = []*member{add("join", token("worker")), add("join", token("worker"))}
	for _, m := range c.all {
		spec := podrun.Spec{Name: m.Name + "-stays", HostPorts: []pods.HostPort{
			{Protocol: svc.TCP, Port: hostPort, PodPort: labtest.EchoPort},
			{Protocol: svc.UDP, Port: hostPort, PodPort: labtest.EchoPort},
		}}
		m.pod, m.spare = labtest.PodOf(t, m.Node, spec).Host, labtest.Pod(t, m.Node, m.Name+"-spare")
		m.service = first.applyService(t, m.Name, spec.Name)
	}
	labtest.Serve(t, c.Router, labtest.EchoPort)
	return c
}

// startTraffic has each pod talk to the next node's, directly and through its service, and to the outside,
// and has the outside talk to each host port. Nothing sends a datagram again, so each loss counts.
func (c *cluster) startTraffic(t *testing.T) (loads []*labtest.Load) {
	rate := max(1, 25/labtest.Slowdown())
	for i, m := range c.all {
		next := c.all[(i+1)%len(c.all)]
		var inside, outside []svc.Frontend
		for _, protocol := range []svc.Protocol{svc.TCP, svc.UDP} {
			inside = append(inside,
				lab.At(protocol, next.pod.Addrs[0], labtest.EchoPort),
				lab.At(protocol, next.service.ClusterIPs[0], 80),
				lab.At(protocol, c.Router.Addrs[0], labtest.EchoPort))
			outside = append(outside, lab.At(protocol, m.Addrs[0], hostPort))
		}
		for from, frontends := range map[*lab.Host][]svc.Frontend{m.pod: inside, c.Router: outside} {
			for _, to := range frontends {
				labtest.Reach(t, from, to)
				conn := labtest.Dial(t, from, to)
				loads = append(loads, labtest.Repeat(rate, 1, func(int) error {
					if _, err := conn.Ask(1000); err != nil {
						return fmt.Errorf("the open connection from %s to %s: %w", from.Name, to, err)
					}
					return nil
				}))
			}
			loads = append(loads, labtest.StartLoad(from, frontends, rate, 20))
		}
	}
	t.Cleanup(func() {
		for _, load := range loads {
			load.Stop(t, math.MaxInt64)
		}
	})
	return loads
}

// upgrade replaces a member's binaries, and then has old and new nodes follow a change of pods and of services.
func (c *cluster) upgrade(t *testing.T, m *member) {
	before := labtest.Ready(t, m.Node)
	labtest.Check(t, m.Stop())
	m.bin = labtest.Bin()
	after := m.start(t)
	if after.Version == released || after.ID != before.ID || !slices.Equal(after.Subnets, before.Subnets) {
		t.Fatalf("%s was %+v, and is %+v", m.Name, before, after)
	}
	labtest.Check(t, m.spare.Remove(labtest.Context(t)))
	fresh := labtest.Pod(t, m.Node, m.Name+"-spare-again")
	for _, server := range []*member{c.servers[0], c.servers[2]} {
		s := server.applyService(t, m.Name+"-by-"+server.Name, m.Name+"-spare*")
		for _, client := range c.all {
			labtest.AwaitServers(t, client.pod, lab.At(svc.TCP, s.ClusterIPs[0], 80), fresh.Name)
		}
	}
	for _, other := range c.all {
		labtest.Check(t, other.Await(labtest.Context(t), func(s lab.Status) bool {
			return s.Ready && len(s.Problems) == 0 && s.Peers == len(c.all)-1
		}))
	}
}

func TestNodeByNodeWithoutLoss(t *testing.T) {
	if releasedBin == "" {
		labtest.Skip(t, labtest.History, errNoHistory.Error())
	}
	// The userspace engine's connections end with its daemon.
	for _, engine := range []string{"nftables", "ipvs"} {
		for _, first := range []string{"servers", "workers"} {
			t.Run(engine+"/"+first+" first", func(t *testing.T) {
				labtest.NeedEngine(t, engine)
				c := releasedCluster(t, engine)
				order := slices.Concat(c.servers, c.workers)
				if first == "workers" {
					order = slices.Concat(c.workers, c.servers)
				}
				loads := c.startTraffic(t)
				for _, m := range order {
					c.upgrade(t, m)
				}
				var requests int64
				for _, load := range loads {
					load.Await(t, 1)
					load.Stop(t, 0)
					requests += load.Done.Load()
				}
				t.Logf("%d requests", requests)
			})
		}
	}
}
