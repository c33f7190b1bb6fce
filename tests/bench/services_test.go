package bench

import (
	"errors"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/google/nftables"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sys/unix"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/internal/lab/svctest"
	"twill/internal/node/statefile"
	"twill/svc"
)

const (
	starts      = 3
	editRounds  = 101
	connections = 2001
	// hugeNumber is that of the one service with 1,000 endpoints.
	hugeNumber = 40_000
)

// A scale is one node in a cluster with a number of services, and what has been measured on it.
type scale struct {
	*labtest.Bed
	size   int
	node   *lab.Node
	huge   svc.Service
	client *lab.Pod
	// probe is a service whose endpoints answer, and direct is one of them.
	probe, direct svc.Frontend

	times           map[string][]time.Duration
	resident, peak  int
	restartsWriting int
}

func (s *scale) note(what string, start time.Time) {
	s.times[what] = append(s.times[what], time.Since(start))
}

func newScale(b *testing.B, size int) *scale {
	s := &scale{Bed: labtest.Empty(b, labtest.On("nftables", lab.IPv4)), size: size, huge: svctest.Numbered(hugeNumber, 1000), times: map[string][]time.Duration{}}
	drafts := []svc.Draft{{Service: s.huge}}
	for n := range size {
		drafts = append(drafts, svc.Draft{Service: svctest.Numbered(n, 5)})
	}
	_, err := s.Catalog.Apply(labtest.Context(b), drafts)
	labtest.Check(b, err)
	s.node = s.Machine(b)
	return s
}

func (s *scale) generation(b *testing.B) uint32 {
	gen, err := (&nftables.Conn{NetNS: s.node.Fd()}).GetGen()
	labtest.Check(b, err)
	return gen.ID
}

// start times a start on an empty kernel, and then one with nothing changed.
func (s *scale) start(b *testing.B) {
	labtest.Check(b, s.node.Reboot(1))
	for _, what := range []string{"cold start", "restart"} {
		labtest.Check(b, errors.Join(s.node.Stop(), statefile.Remove(s.node.Paths.SubnetFile)))
		before, start := s.generation(b), time.Now()
		labtest.Check(b, s.node.Start())
		// The daemon writes this file when it is ready.
		for _, err := os.Stat(s.node.Paths.SubnetFile); err != nil; _, err = os.Stat(s.node.Paths.SubnetFile) {
			time.Sleep(2 * time.Millisecond)
		}
		s.note(what, start)
		if status := labtest.Ready(b, s.node); status.Frontends != s.size+1 {
			b.Fatalf("%d frontends, want %d", status.Frontends, s.size+1)
		}
		if what == "restart" && s.generation(b) != before {
			s.restartsWriting++
		}
	}
}

func (s *scale) addProbe(b *testing.B) {
	var servers []*lab.Host
	for range 5 {
		servers = append(servers, labtest.Pod(b, s.node, "server").Host)
	}
	s.client, s.direct = labtest.Pod(b, s.node, "client"), lab.At(svc.TCP, servers[0].Addrs[0], labtest.EchoPort)
	s.probe = lab.At(svc.TCP, s.Put(b, labtest.Web("probe", servers...)).ClusterIPs[0], 80)
	labtest.Reach(b, s.client.Host, s.probe)
}

// connect times a blocking connect, which on one node is the work for its first packet and the answer.
func (s *scale) connect(b *testing.B, what string, to svc.Frontend) {
	labtest.Check(b, s.client.Do(func() error {
		fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		start := time.Now()
		err = unix.Connect(fd, &unix.SockaddrInet4{Addr: to.Addr.Addr().As4(), Port: int(to.Addr.Port())})
		s.note(what, start)
		return errors.Join(err, unix.Close(fd))
	}))
}

// edit times each kind of change, from before the write to etcd until the kernel announces the commit.
func (s *scale) edit(b *testing.B, prefix string, service *svc.Service, round int) {
	var events int
	labtest.Check(b, s.node.Do(func() (err error) {
		if events, err = unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_NETFILTER); err != nil {
			return err
		}
		return errors.Join(unix.SetsockoptInt(events, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 16<<20),
			unix.Bind(events, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: 1 << (unix.NFNLGRP_NFTABLES - 1)}))
	}))
	defer func() { _ = unix.Close(events) }()
	for _, e := range svctest.Edits(round) {
		service.Endpoints = e.Apply(service.Endpoints)
		value, err := statefile.Format[svc.Service]{Version: 1}.Encode(*service)
		labtest.Check(b, err)
		start := time.Now()
		_, err = s.Store.Txn(b.Context(), nil, clientv3.OpPut(s.Store.Keys.Services()+service.Name, string(value)))
		labtest.Check(b, errors.Join(err, awaitCommit(events)))
		s.note(prefix+e.Name, start)
		time.Sleep(5 * time.Millisecond)
	}
}

func awaitCommit(events int) error {
	for buffer := make([]byte, 1<<16); ; {
		n, err := unix.Read(events, buffer)
		if err != nil && !errors.Is(err, unix.EINTR) {
			return err
		}
		messages, _ := syscall.ParseNetlinkMessage(buffer[:max(n, 0)])
		for _, m := range messages {
			if m.Header.Type == unix.NFNL_SUBSYS_NFTABLES<<8|unix.NFT_MSG_NEWGEN {
				return nil
			}
		}
	}
}

func BenchmarkServices(b *testing.B) {
	labtest.NeedRoot(b)
	scales := []*scale{newScale(b, 1000), newScale(b, 10_000), newScale(b, 30_000)}
	inTurn := func(rounds int, measure func(s *scale, round int)) {
		for round := range rounds {
			for _, s := range scales {
				measure(s, round)
			}
		}
	}
	inTurn(starts, func(s *scale, _ int) { s.start(b) })
	inTurn(1, func(s *scale, _ int) { s.addProbe(b) })
	inTurn(editRounds, func(s *scale, round int) { s.edit(b, "", new(svctest.Numbered(round*s.size/editRounds, 5)), round) })
	inTurn(editRounds/4, func(s *scale, round int) { s.edit(b, "1,000 endpoints: ", &s.huge, round) })
	inTurn(connections, func(s *scale, _ int) {
		s.connect(b, "connect to a service", s.probe)
		s.connect(b, "connect to a pod", s.direct)
	})
	inTurn(1, func(s *scale, _ int) { s.resident, s.peak = memory(b, s.node.PID()) })

	t := newTable("Services of five endpoints, and one of 1,000; IPv4, vxlan backend, nftables engine; medians, the sizes taken in turn.")
	defer t.Flush()
	t.row("services\t1,000\t10,000\t30,000\t30,000 to 1,000")
	for _, what := range []string{
		"add", "replace", "remove", "1,000 endpoints: add", "1,000 endpoints: replace", "1,000 endpoints: remove",
		"connect to a service", "connect to a pod", "cold start", "restart",
	} {
		var ms [3]float64
		for i, s := range scales {
			ms[i] = median(s.times[what]).Seconds() * 1000
		}
		t.row("%s, ms\t%.4g\t%.4g\t%.4g\t%.2f", what, ms[0], ms[1], ms[2], ms[2]/ms[0])
	}
	small, middle, large := scales[0], scales[1], scales[2]
	t.row("restarts that wrote\t%d\t%d\t%d\t", small.restartsWriting, middle.restartsWriting, large.restartsWriting)
	t.row("resident MiB\t%d\t%d\t%d\t%.2f", small.resident>>10, middle.resident>>10, large.resident>>10, float64(large.resident)/float64(small.resident))
	t.row("peak MiB\t%d\t%d\t%d\t%.2f", small.peak>>10, middle.peak>>10, large.peak>>10, float64(large.peak)/float64(small.peak))
}
