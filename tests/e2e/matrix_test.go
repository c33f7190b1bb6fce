// Package e2e runs whole clusters of real daemons, and judges them by the packets that arrive.
package e2e

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os/exec"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/svc"
)

func TestMain(m *testing.M) { labtest.Main(m) }

// A transport is a backend in one of its forms.
type transport struct {
	name, backend string
	// plain has the kernel refuse the daemon's offloads.
	plain bool
	// wrapped says that pod traffic between nodes is in a tunnel, which has that UDP port, if any.
	wrapped bool
	port    uint16
	// cores, if set, is how many the daemon believes that it has.
	cores int
}

var transports = []transport{
	{name: "vxlan", backend: `{"Type":"vxlan"}`, wrapped: true, port: 8472},
	{name: "host-gw", backend: `{"Type":"host-gw"}`},
	{name: "udp", backend: `{"Type":"udp"}`, wrapped: true, port: 8285, cores: 8},
	{name: "udp without offloads", backend: `{"Type":"udp"}`, plain: true, wrapped: true, port: 8285},
	{name: "ipip", backend: `{"Type":"ipip"}`, wrapped: true},
	{name: "vxlan with direct routing", backend: `{"Type":"vxlan","DirectRouting":true}`},
	{name: "wireguard", backend: `{"Type":"wireguard"}`},
	{name: "vxlan with the fast path", backend: labtest.FastPath, wrapped: true, port: 8472},
}

// TestMatrix runs each transport on each engine. Unless the full matrix is asked for, the transports
// take the address families in turn, and on nftables each has dual stack too.
func TestMatrix(t *testing.T) {
	labtest.Engines(t, func(t *testing.T, engine string) {
		for i, tr := range transports {
			for j, stack := range []lab.Stack{lab.Dual, lab.IPv4, lab.IPv6} {
				chosen := labtest.FullMatrix() || i%3 == j || engine == "nftables" && stack == lab.Dual
				if chosen && (tr.name != "ipip" || stack == lab.IPv4) {
					t.Run(fmt.Sprintf("%s/%s", tr.name, stack), func(t *testing.T) {
						if i > 2 {
							labtest.Sampled(t, engine)
						}
						testPaths(t, engine, tr, stack)
					})
				}
			}
		}
	})
}

func testPaths(t *testing.T, engine string, tr transport, stack lab.Stack) {
	options := labtest.On(engine, stack)
	options.Backend = tr.backend
	b := labtest.Empty(t, options)
	for range 2 {
		n := b.Machine(t)
		if tr.plain {
			n.Launch = withoutOffloads(n)
		} else if tr.cores > 0 {
			n.Launch = func(cmd *exec.Cmd) error {
				cmd.Env = append(cmd.Env, fmt.Sprint("GOMAXPROCS=", tr.cores))
				return n.Do(cmd.Start)
			}
		}
		labtest.Check(t, n.Start())
	}
	labtest.Check(t, b.AwaitMesh(labtest.Context(t)))
	node := b.Nodes[0]
	client, near, far := labtest.Pod(t, node, "client").Host, labtest.Pod(t, node, "near").Host, labtest.Pod(t, b.Nodes[1], "far").Host
	labtest.Serve(t, b.Router, labtest.EchoPort)
	services := map[*lab.Host]svc.Service{}
	for _, h := range []*lab.Host{client, near, far} {
		services[h] = b.Put(t, labtest.Web(h.Name, h))
	}
	empty := b.Apply(t, labtest.Web("empty"))
	if strings.Contains(tr.backend, "udp") {
		labtest.ReachPod(t, client, far)
		labtest.Contains(t, node.Log(), fmt.Sprintf("tunOffloads=%t udpOffloads=%[1]t", !tr.plain))
	}

	for i, self := range client.Addrs {
		for _, protocol := range []svc.Protocol{svc.TCP, svc.UDP} {
			direct := func(h *lab.Host) svc.Frontend { return lab.At(protocol, h.Addrs[i], labtest.EchoPort) }
			service := func(h *lab.Host) svc.Frontend { return lab.At(protocol, services[h].ClusterIPs[i], 80) }
			throughService := self
			if engine == "userspace" {
				throughService = netip.Addr{}
			}
			for _, path := range []struct {
				from, to *lab.Host
				at       svc.Frontend
				// seenAs is the source that the server must see, if that is promised.
				seenAs netip.Addr
			}{
				{client, far, direct(far), self},
				{client, near, direct(near), self},
				{far, client, direct(client), far.Addrs[i]},
				{node.Host, far, direct(far), netip.Addr{}},
				{node.Host, near, direct(near), netip.Addr{}},
				{client, b.Router, direct(b.Router), node.Addrs[i]},
				{client, far, service(far), throughService},
				{client, near, service(near), throughService},
				{client, client, service(client), netip.Addr{}},
				{node.Host, far, service(far), netip.Addr{}},
				{node.Host, near, service(near), netip.Addr{}},
			} {
				if a := labtest.Ask(t, path.from, path.at); a.Server != path.to.Name || path.seenAs.IsValid() && a.Client != path.seenAs {
					t.Errorf("%s to %s: %+v, want %s to see %s", path.from.Name, path.at, a, path.to.Name, path.seenAs)
				}
				if protocol == svc.TCP {
					transfer(t, path.from, path.at, path.from == client && path.at == service(far))
				}
			}
			if _, err := client.Ask(lab.At(protocol, empty.ClusterIPs[i], 80), labtest.Patience()); !errors.Is(err, syscall.ECONNREFUSED) {
				t.Errorf("a service without endpoints: %v, want it refused", err)
			}
		}
		if tr.name != "wireguard" {
			checkUnderlay(t, node, client, lab.At(svc.TCP, services[far].ClusterIPs[i], 80), far.Addrs[i], tr)
		}
		checkUnleased(t, client, self)
	}
	if engine == "ipvs" {
		// The node's pods leave UDP over IPv6 to nftables, so an outside client adds to the counts.
		for _, addr := range services[far].ClusterIPs {
			if addr.Is6() {
				labtest.Check(t, b.Router.Route(addr, node.Host))
				labtest.Ask(t, b.Router, lab.At(svc.UDP, addr, 80))
			}
		}
		checkIPVSCounters(t, node, services[far])
	}
}

// transfer sends 10 MB through an echo server, and compares what comes back. An emulated machine
// sends less, except on the main path of the full matrix.
func transfer(t *testing.T, from *lab.Host, to svc.Frontend, main bool) {
	t.Helper()
	size := 10 << 20
	if !main || !labtest.FullMatrix() {
		size /= labtest.Slowdown() * labtest.Slowdown()
	}
	sent := make([]byte, size)
	_, _ = rand.Read(sent)
	conn := labtest.Dial(t, from, to)
	defer conn.Close()
	go func() { _, _ = conn.Write(sent) }() // The read below shows a failure.
	got := make([]byte, len(sent))
	if n, err := io.ReadFull(conn.Reader, got); err != nil || !bytes.Equal(got, sent) {
		t.Fatalf("%s to %s: %d of %d bytes came back, or they differ: %v", from.Name, to, n, len(sent), err)
	}
}

// checkUnderlay shows that DNAT comes before the overlay.
func checkUnderlay(t *testing.T, node *lab.Node, client *lab.Host, service svc.Frontend, endpoint netip.Addr, tr transport) {
	t.Helper()
	capture, err := node.Capture()
	labtest.Check(t, err)
	labtest.Ask(t, client, service)
	packets, err := capture.Stop()
	labtest.Check(t, err)
	carried := 0
	for _, p := range slices.DeleteFunc(packets, func(p lab.Packet) bool { return p.Link != "eth0" }) {
		seen := p.Header
		if p.Inner != nil {
			seen = *p.Inner
		}
		if seen.To.Addr() == service.Addr.Addr() || seen.From.Addr() == service.Addr.Addr() {
			t.Errorf("the service's address is on the underlay: %+v", seen)
		}
		if seen.To.Addr() == endpoint && (p.Inner != nil) == tr.wrapped && (!tr.wrapped || p.To.Port() == tr.port) {
			carried++
		}
	}
	if carried == 0 {
		t.Errorf("no packet for %s on the underlay, with tunnel port %d, among %+v", endpoint, tr.port, packets)
	}
}

// checkUnleased shows that a packet for a subnet that no node has is answered with ICMP.
func checkUnleased(t *testing.T, client *lab.Host, family netip.Addr) {
	t.Helper()
	nowhere := netip.MustParseAddr(map[bool]string{true: "10.244.200.9", false: "fd00:10:244:c8::9"}[family.Is4()])
	if _, err := client.Ask(lab.At(svc.TCP, nowhere, 80), labtest.Patience()); !errors.Is(err, syscall.EHOSTUNREACH) && !errors.Is(err, syscall.ENETUNREACH) {
		t.Errorf("to %s: %v, want it unreachable", nowhere, err)
	}
}

func checkIPVSCounters(t *testing.T, node *lab.Node, s svc.Service) {
	t.Helper()
	for _, addr := range s.ClusterIPs {
		for _, protocol := range []string{"TCP", "UDP"} {
			// Connections, packets in and packets out. The kernel sums them every two seconds.
			counted := regexp.MustCompile(protocol + ` +` + regexp.QuoteMeta(netip.AddrPortFrom(addr, 80).String()) + `( +[1-9]\d*){3}`)
			labtest.Eventually(t, func() error {
				if stats := labtest.Sh(t, node.Host, "ipvsadm -Ln --stats --exact"); !counted.MatchString(stats) {
					return fmt.Errorf("IPVS counted nothing for %s %s:\n%s", protocol, addr, stats)
				}
				return nil
			})
		}
	}
	labtest.Contains(t, labtest.Sh(t, node.Host, "ipvsadm -L --timeout"), "86400")
}

// withoutOffloads starts a daemon under a seccomp filter that has the kernel refuse TUN offloads,
// UDP segmentation and GRO, as an old or sandboxed one does.
func withoutOffloads(n *lab.Node) func(*exec.Cmd) error {
	const (
		number, secondArgument = 0, 24 // in struct seccomp_data
		load, ifEqual, answer  = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, unix.BPF_RET | unix.BPF_K
	)
	var filter []unix.SockFilter
	for call, argument := range map[uint32]uint32{unix.SYS_IOCTL: unix.TUNSETOFFLOAD, unix.SYS_SETSOCKOPT: unix.SOL_UDP} {
		filter = append(filter, []unix.SockFilter{
			{Code: load, K: number}, {Code: ifEqual, K: call, Jf: 3},
			{Code: load, K: secondArgument}, {Code: ifEqual, K: argument, Jf: 1},
			{Code: answer, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EINVAL)},
		}...)
	}
	filter = append(filter, unix.SockFilter{Code: answer, K: unix.SECCOMP_RET_ALLOW})
	return func(cmd *exec.Cmd) error {
		return n.Do(func() error {
			runtime.LockOSThread() // Never undone, so that the filtered thread ends with this call.
			program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
			if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, uintptr(unsafe.Pointer(&program))); errno != 0 {
				return errno
			}
			return cmd.Start()
		})
	}
}
