package e2e

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/miekg/dns"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/svc"
)

// serveResolver answers every query on the router with the router's address.
func serveResolver(t *testing.T, b *labtest.Bed) (resolvConf string) {
	t.Helper()
	handler := dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
		reply := new(dns.Msg).SetReply(query)
		reply.Answer = []dns.RR{&dns.A{Hdr: dns.RR_Header{Name: query.Question[0].Name, Rrtype: dns.TypeA, Class: dns.ClassINET}, A: b.Router.Addrs[0].AsSlice()}}
		_ = w.WriteMsg(reply)
	})
	labtest.Check(t, b.Router.Do(func() error {
		udp, err := net.ListenPacket("udp", ":53")
		tcp, failure := net.Listen("tcp", ":53")
		if err = errors.Join(err, failure); err != nil {
			return err
		}
		for _, server := range []*dns.Server{{PacketConn: udp, Handler: handler}, {Listener: tcp, Handler: handler}} {
			go func() { _ = server.ActivateAndServe() }()
			t.Cleanup(func() { _ = server.Shutdown() })
		}
		return nil
	}))
	// The first is the node's own server, and the second refuses.
	resolvConf = filepath.Join(t.TempDir(), "resolv.conf")
	labtest.Check(t, os.WriteFile(resolvConf, []byte("search example.com\nnameserver 10.244.1.1\nnameserver 127.0.0.1\nnameserver 192.0.2.254\n"), 0o644))
	return resolvConf
}

func TestNames(t *testing.T) {
	t.Parallel()
	labtest.NeedEngine(t, "nftables")
	b := labtest.Empty(t, labtest.On("nftables", lab.Dual))
	b.Flags = append(b.Flags, "--resolv-conf", serveResolver(t, b))
	near, far := b.Machine(t), b.Machine(t)
	servers := labtest.Start(t, near).DNS.Servers
	labtest.Start(t, far)
	client, stranger := labtest.Pod(t, near, "client"), labtest.Pod(t, far, "stranger")
	web, spaced := b.Put(t, labtest.Web("web", stranger.Host)), labtest.Web("db")
	spaced.Namespace = "shop"
	spaced = b.Apply(t, spaced)

	for name, want := range map[string][]netip.Addr{"web": web.ClusterIPs, "WEB.Cluster.Local": web.ClusterIPs, "db.shop.cluster.local": spaced.ClusterIPs} {
		for _, server := range servers {
			if got := labtest.Resolve(t, client.Host, server, name); !slices.Equal(got, want) {
				t.Errorf("%s at %s is %v, want %v", name, server, got, want)
			}
		}
	}
	for _, protocol := range []string{"udp", "tcp"} {
		for _, from := range []*lab.Host{client.Host, near.Host} {
			for name, want := range map[string]string{"web.cluster.local": "10.96.", "db.cluster.local": "NXDOMAIN", "www.example.com": "192.0.2.254", "db.shop": "192.0.2.254"} {
				labtest.Contains(t, labtest.Query(t, from, servers[0], protocol, name, dns.TypeA).String(), want)
			}
		}
		labtest.Contains(t, labtest.Query(t, client.Host, servers[0], protocol, "web.cluster.local", dns.TypeMX).String(), "NOERROR", "ANSWER: 0", "SOA")
		labtest.Contains(t, labtest.Query(t, stranger.Host, servers[0], protocol, "web", dns.TypeA).String(), "REFUSED")
	}
	results, _ := filepath.Glob(filepath.Join(near.Paths.CNIDataDir, "results/*"))
	result, err := os.ReadFile(results[0])
	labtest.Check(t, err)
	labtest.Contains(t, string(result), `"nameservers":["10.244.1.1","fd00:10:244:1::1"]`, `"search":["cluster.local","example.com"]`)
	labtest.Contains(t, labtest.Twill(t, near, "run", "--", labtest.Tool(t, "getent"), "ahostsv4", "web"), web.ClusterIPs[0].String())

	labtest.Twill(t, near, "network", "set", "--cluster-domain", "Twill.Test.")
	labtest.Check(t, near.Await(labtest.Context(t), func(s lab.Status) bool { return s.Ready && s.DNS != nil && s.DNS.Search[0] == "twill.test" }))
	labtest.Contains(t, labtest.Query(t, client.Host, servers[0], "udp", "web.twill.test", dns.TypeA).String(), web.ClusterIPs[0].String())
}

func TestNamesWaitForTheirPort(t *testing.T) {
	t.Parallel()
	labtest.NeedEngine(t, "nftables")
	b := labtest.Empty(t, labtest.On("nftables", lab.IPv4))
	n := b.Machine(t)
	labtest.Check(t, n.Serve(svc.TCP, 53))
	if status := labtest.Start(t, n); status.DNS != nil {
		t.Errorf("pods are told of %+v, which is another program", status.DNS)
	}
	labtest.Problem(t, n, "pods cannot resolve services", "address already in use")
	n.Silence()
	labtest.Check(t, n.Await(labtest.Context(t), func(s lab.Status) bool { return s.DNS != nil && len(s.Problems) == 0 }))
}
