package isolation

import (
	"fmt"
	"net"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/svc"
)

// crowd is how many pods start at once.
func crowd() int {
	if labtest.Slowdown() > 1 && !labtest.FullMatrix() {
		return 5
	}
	return 50
}

// listen returns a UDP socket of a host, which ends with the test.
func listen(t *testing.T, h *lab.Host, port int) (conn *net.UDPConn) {
	labtest.Check(t, h.Do(func() (err error) { conn, err = net.ListenUDP("udp", &net.UDPAddr{Port: port}); return err }))
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// heard returns the datagrams that a socket gets until it has been silent for a glance.
func heard(conn *net.UDPConn) (texts []string) {
	for buffer := make([]byte, 1500); ; {
		_ = conn.SetReadDeadline(time.Now().Add(labtest.Glance()))
		n, _, err := conn.ReadFrom(buffer)
		if err != nil {
			return texts
		}
		texts = append(texts, string(buffer[:n]))
	}
}

// delivered returns how many datagrams have reached a host's UDP, whether or not anyone listened.
func delivered(t *testing.T, h *lab.Host) (count int) {
	for line := range strings.Lines(labtest.Sh(t, h, "nstat -asz UdpInDatagrams UdpNoPorts Udp6InDatagrams Udp6NoPorts")) {
		var name string
		var n int
		_, _ = fmt.Sscan(line, &name, &n) // The heading has no number.
		count += n
	}
	return count
}

func TestANewPodIsNeverOpen(t *testing.T) {
	kernelEngines(t, func(t *testing.T, engine string) {
		w := newWorld(t, labtest.On(engine, lab.IPv4))
		open, closed := w.addPod(t, 0, "y/a"), w.addPod(t, 0, "x/a")
		w.apply(t, np("all", denyAll))
		await(t, reaching(open.Host, closed, false))
		sink, next := listen(t, open.Host, 7000), closed.Addrs[0]
		var addrs []netip.Addr
		for range crowd() {
			next = next.Next()
			addrs = append(addrs, next)
		}
		flood := labtest.Repeat(2000/labtest.Slowdown(), 1, func(n int) error {
			_, _ = sink.WriteToUDPAddrPort([]byte("flood"), netip.AddrPortFrom(addrs[n%len(addrs)], 7000)) // An address may have no pod yet.
			return nil
		})
		pods, errs := make([]*lab.Pod, len(addrs)), make([]error, len(addrs))
		var wg sync.WaitGroup
		for i, addr := range addrs {
			wg.Go(func() {
				s := spec(fmt.Sprint("x/new", i))
				s.Addrs = []netip.Addr{addr}
				if pods[i], errs[i] = w.Nodes[0].AddPod(labtest.Context(t), s); errs[i] == nil {
					_, _ = pods[i].Ask(lab.At(svc.UDP, open.Addrs[0], 7000), time.Millisecond*20) // The sink answers nothing.
				}
			})
		}
		wg.Wait()
		flood.Await(t, 2*len(addrs))
		flood.Stop(t, 0)
		for i, p := range pods {
			if labtest.Check(t, errs[i]); delivered(t, p.Host) > 0 {
				t.Errorf("%s has got datagrams", p.Name)
			}
		}
		if got := heard(sink); len(got) > 0 {
			t.Errorf("the new pods have sent %q", got)
		}
		// The count is one that can rise.
		w.only(t)
		await(t, reaching(open.Host, closed, true))
		if delivered(t, closed.Host) == 0 {
			t.Error("no datagram is counted")
		}
	})
}

func TestNewClientsConnectAtOnce(t *testing.T) {
	kernelEngines(t, func(t *testing.T, engine string) {
		w := newWorld(t, labtest.On(engine, lab.IPv4))
		server, stranger := w.addPod(t, 0, "x/a"), w.addPod(t, 1, "x/c")
		w.apply(t, np("p", "ingress: [{from: [{podSelector: "+podB+"}]}]"))
		await(t, reaching(stranger.Host, server, false))
		var wg sync.WaitGroup
		for i := range crowd() {
			wg.Go(func() {
				client, err := w.Nodes[i%2].AddPod(labtest.Context(t), spec(fmt.Sprint("x/client", i), "pod=b"))
				if err == nil {
					_, err = client.Ask(lab.At(svc.TCP, server.Addrs[0], 80), labtest.Patience())
				}
				if err != nil {
					t.Error(err)
				}
			})
		}
		wg.Wait()
	})
}

func TestTheNextPodWithAnAddressInheritsNothing(t *testing.T) {
	kernelEngines(t, func(t *testing.T, engine string) {
		w := newWorld(t, labtest.On(engine, lab.Dual))
		server, neighbour, job := w.addPod(t, 0, "x/a"), w.addPod(t, 1, "y/a"), w.addPod(t, 1, "x/b")
		w.apply(t, np("p", "ingress: [{from: [{podSelector: "+podB+"}]}]"), np("q", "podSelector: "+podC+", "+noIngress))
		succeed := func(name string) *lab.Pod {
			labtest.Check(t, job.Remove(labtest.Context(t)))
			s := spec(name)
			s.Addrs = job.Addrs
			return labtest.PodOf(t, job.Node, s)
		}
		await(t, reaching(job.Host, server, true), reaching(neighbour.Host, server, false))
		// The neighbour could go on answering this flow, past the next pod's isolation.
		theirs, ours := listen(t, neighbour.Host, 7000), listen(t, job.Host, 7001)
		for _, addr := range neighbour.Addrs {
			_, err := ours.WriteToUDPAddrPort([]byte("question"), netip.AddrPortFrom(addr, 7000))
			labtest.Check(t, err)
		}
		if got := heard(theirs); len(got) != 2 {
			t.Fatalf("the neighbour has got %q", got)
		}
		labtest.Check(t, ours.Close())

		job = succeed("x/c")
		ours = listen(t, job.Host, 7001)
		for _, addr := range job.Addrs {
			_, err := theirs.WriteToUDPAddrPort([]byte("answer"), netip.AddrPortFrom(addr, 7001))
			labtest.Check(t, err)
		}
		if got := heard(ours); len(got) > 0 {
			t.Errorf("the next pod has got %q", got)
		}
		labtest.Check(t, ours.Close())
		await(t, reaching(job.Host, server, false))
		job = succeed("x/b")
		await(t, reaching(job.Host, server, true))
	})
}
