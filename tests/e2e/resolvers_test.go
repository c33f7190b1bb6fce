package e2e

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/miekg/dns"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
)

func TestOnePodsIdleConnectionsStarveNoOther(t *testing.T) {
	t.Parallel()
	labtest.NeedEngine(t, "nftables")
	labtest.Costly(t)
	n := labtest.New(t, 1, labtest.On("nftables", lab.IPv4)).Nodes[0]
	server, hog, other := labtest.Ready(t, n).DNS.Servers[0], labtest.Pod(t, n, "hog"), labtest.Pod(t, n, "other")
	labtest.Check(t, hog.Do(func() error {
		for range 3000 {
			conn, err := net.Dial("tcp", netip.AddrPortFrom(server, 53).String())
			if err != nil {
				return err
			}
			t.Cleanup(func() { _ = conn.Close() })
		}
		return nil
	}))
	labtest.Check(t, other.Do(func() error {
		// It would take several of the server's idle timeouts for the hog's connections to make room.
		client := dns.Client{Net: "tcp", Timeout: 5 * time.Second}
		_, _, err := client.Exchange(new(dns.Msg).SetQuestion("any.cluster.local.", dns.TypeA), netip.AddrPortFrom(server, 53).String())
		return err
	}))
}

func TestADeadFirstResolverFailsNoQuery(t *testing.T) {
	t.Parallel()
	labtest.NeedEngine(t, "nftables")
	labtest.Costly(t)
	b := labtest.Empty(t, labtest.On("nftables", lab.IPv4))
	resolvConf := serveResolver(t, b)
	labtest.Check(t, os.WriteFile(resolvConf, []byte("nameserver 192.0.2.253\nnameserver 192.0.2.254\n"), 0o644))
	n := b.Machine(t)
	n.Flags = []string{"--resolv-conf", resolvConf}
	labtest.Sh(t, n.Host, "ip neigh add 192.0.2.253 lladdr 02:00:00:00:00:fd dev eth0")
	server := netip.AddrPortFrom(labtest.Start(t, n).DNS.Servers[0], 53).String()
	var (
		wg     sync.WaitGroup
		failed atomic.Int32
	)
	const queries = 750
	labtest.Check(t, labtest.Pod(t, n, "client").Do(func() error {
		client := dns.Client{Timeout: labtest.Patience()}
		for range queries {
			conn, err := client.Dial(server)
			if err != nil {
				return err
			}
			wg.Go(func() {
				defer conn.Close()
				reply, _, err := client.ExchangeWithConn(new(dns.Msg).SetQuestion("www.example.com.", dns.TypeA), conn)
				if err == nil && reply.Rcode != dns.RcodeSuccess {
					failed.Add(1)
				}
			})
			time.Sleep(3 * time.Millisecond)
		}
		return nil
	}))
	wg.Wait()
	if failed.Load() > 0 {
		t.Errorf("%d of %d queries got SERVFAIL", failed.Load(), queries)
	}
}

func TestRunKeepsItsResolver(t *testing.T) {
	t.Parallel()
	labtest.NeedEngine(t, "nftables")
	labtest.NeedRoot(t)
	b := labtest.New(t, 1, labtest.On("nftables", lab.IPv4))
	n := b.Nodes[0]
	gateway := labtest.Ready(t, n).DNS.Servers[0]
	for name, machine := range map[string]struct{ prepare, file string }{
		"a plain file":     {"echo 'nameserver 127.0.0.9' >/etc/resolv.conf", "/etc/resolv.conf"},
		"systemd-resolved": {"ln -s /run/systemd/resolve/stub-resolv.conf /etc/resolv.conf", "/run/systemd/resolve/stub-resolv.conf"},
	} {
		// The machine is one with an /etc of its own, which replaces its file while the pod runs.
		script := fmt.Sprintf(`export PATH; mount -t tmpfs etc /etc
			mkdir -p /run/systemd/resolve; mount -t tmpfs resolved /run/systemd/resolve
			touch /run/systemd/resolve/io.systemd.Resolve /run/systemd/resolve/stub-resolv.conf; %s
			mkfifo /etc/started /etc/replaced
			(read _ </etc/started; echo 'nameserver 127.0.0.9' >%[2]s.new; mv %[2]s.new %[2]s; echo >/etc/replaced) >/dev/null 2>&1 &
			"$1" run -- sh -ec 'echo >/etc/started; read _ </etc/replaced; test ! -e /run/systemd/resolve/io.systemd.Resolve
				for try in $(seq 100); do grep -x "nameserver %[3]s" /etc/resolv.conf && exit; sleep 0.1; done; exit 1'`,
			machine.prepare, machine.file, gateway)
		cmd := n.Command("--version")
		cmd.Path = labtest.Tool(t, "unshare")
		cmd.Args = []string{cmd.Path, "-m", "sh", "-ec", script, "sh", filepath.Join(labtest.Bin(), "twill")}
		if out, err := n.Run(cmd); err != nil {
			t.Errorf("%s: %v\n%s", name, err, out)
		}
	}
}
