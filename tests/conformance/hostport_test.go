package conformance

import (
	"fmt"
	"net/netip"
	"sync"
	"time"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/internal/node/podrun"
	"twill/internal/node/pods"
	"twill/svc"
)

var localhost = netip.MustParseAddr("127.0.0.1")

func (c *trial) publishing(hostIP netip.Addr, port uint16) podrun.Spec {
	return podrun.Spec{
		Name:      fmt.Sprint("pod-", c.serial.Add(1)),
		HostPorts: []pods.HostPort{{HostIP: hostIP, Protocol: c.protocol, Port: port, PodPort: labtest.EchoPort}},
	}
}

var hostPortCases = []testCase{
	{"a host port works once ADD returns, until DEL", both, func(c *trial) {
		port := c.uniquePort()
		pod, to := labtest.PodOf(c, c.Nodes[0], c.publishing(netip.Addr{}, port)), c.at(c.A.Addr(c.family), port)
		if got := c.ask(c.R, to).Client; got != c.R.Addr(c.family) {
			c.Fatalf("the pod saw %s, want the client's own address", got)
		}
		for _, client := range []*lab.Host{c.A, c.a1, c.b1, pod.Host} {
			c.reaches(client, to, pod.Host)
		}
		c.reaches(c.A, c.at(localhost, port), pod.Host)
		c.refused(c.R, c.at(c.B.Addr(c.family), port))
		labtest.Check(c, pod.Remove(labtest.Context(c)))
		c.Settle(c)
		next := labtest.PodOf(c, c.Nodes[0], c.publishing(netip.Addr{}, port))
		c.reaches(c.R, to, next.Host)
	}},
	{"a host port keeps to its hostIP", both, func(c *trial) {
		port, public := c.uniquePort(), c.A.Addr(c.family)
		private := labtest.PodOf(c, c.Nodes[0], c.publishing(localhost, port))
		c.refused(c.R, c.at(public, port))
		open := labtest.PodOf(c, c.Nodes[0], c.publishing(public, port))
		c.reaches(c.A, c.at(localhost, port), private.Host)
		c.reaches(c.R, c.at(public, port), open.Host)
	}},
	{"a host port that is taken names its holder", both, func(c *trial) {
		port, s := c.uniquePort(), c.apply(c.service(c.b1))
		holder := labtest.PodOf(c, c.Nodes[0], c.publishing(c.A.Addr(c.family), port))
		for port, name := range map[uint16]string{port: holder.Name, s.Ports[0].NodePort: s.Name, hostPort: "(pid 1)"} {
			// A pod that is about to be refused holds nothing against the others.
			var wg sync.WaitGroup
			errs := make([]error, 4)
			for i := range errs {
				wg.Go(func() { _, errs[i] = c.Nodes[0].AddPod(labtest.Context(c), c.publishing(netip.Addr{}, port)) })
			}
			wg.Wait()
			for _, err := range errs {
				labtest.Refused(c, err, "is taken by", name)
			}
		}
		c.reaches(c.R, c.at(c.A.Addr(c.family), port), holder.Host)
	}},
}

var safetyCases = []testCase{
	{"an external IP of a node or of etcd takes only its port", both, func(c *trial) {
		s, port := c.service(c.c1), c.uniquePort()
		s.Ports[0].Port, s.ExternalIPs = port, []netip.Addr{c.B.Addr(c.family), c.R.Addr(c.family)}
		c.apply(s) // Its return shows that the nodes still reach etcd.
		for _, client := range []*lab.Host{c.A, c.a1} {
			for _, addr := range s.ExternalIPs {
				c.reaches(client, c.at(addr, port), c.c1)
			}
			c.reaches(client, c.at(c.B.Addr(c.family), hostPort), c.B)
			c.reaches(client, c.at(c.b1.Addr(c.family), labtest.EchoPort), c.b1)
		}
	}},
	{"a service's address does not expose the node's sockets", both, func(c *trial) {
		s := c.apply(c.service(c.b1))
		c.refused(c.a1, c.at(s.ClusterIPs[0], hostPort))
		c.refused(c.a1, c.at(c.unique("10.96", "fd00:10:96"), 80))
	}},
	{"the older service keeps a frontend", both, func(c *trial) {
		older, newer := c.service(c.b1), c.service(c.c1)
		older.ExternalIPs = []netip.Addr{c.outsideAddr(c.A)}
		newer.ExternalIPs = older.ExternalIPs
		newer.Name = "a-" + newer.Name
		if c.apply(older); c.Kube != nil {
			time.Sleep(time.Second) // Kubernetes counts age in seconds.
		}
		c.apply(newer)
		c.reaches(c.R, c.at(older.ExternalIPs[0], 80), c.b1)
		c.reaches(c.a1, c.clusterIP(newer), c.c1)
		labtest.Problem(c, c.Nodes[0], newer.Name, "the older service", older.Name)
		c.delete(older)
		c.reaches(c.R, c.at(older.ExternalIPs[0], 80), c.c1)
	}},
	{"a node port over a process is reported", both, func(c *trial) {
		s := c.service(c.b1)
		labtest.Check(c, c.C.Serve(c.protocol, s.Ports[0].NodePort))
		c.reaches(c.R, c.nodePort(c.apply(s), c.C), c.b1)
		labtest.Problem(c, c.Nodes[2], s.Name, `the process "exe" (pid 1)`)
	}},
	{"only the userspace engine tries the next endpoint", both, func(c *trial) {
		s := c.service(c.b1, c.c1)
		s.Endpoints[1].Ports = []svc.EndpointPort{{Protocol: c.protocol, Port: 9}}
		if c.apply(s); c.engine == "userspace" {
			c.reaches(c.a1, c.clusterIP(s), c.b1)
			return
		}
		labtest.Eventually(c, func() error {
			if _, err := c.try(c.a1, c.clusterIP(s), labtest.Patience()); err == nil || timedOut(err) {
				return fmt.Errorf("no request was refused: %v", err) //nolint:errorlint // It may be nil.
			}
			return nil
		})
	}},
}
