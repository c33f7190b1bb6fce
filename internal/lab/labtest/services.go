package labtest

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"testing"

	"github.com/miekg/dns"

	"twill/internal/lab"
	"twill/internal/linux/kernel"
	"twill/svc"
)

// AwaitServers waits until new connections reach all of some servers and no other or, with none
// named, are refused.
func AwaitServers(t testing.TB, from *lab.Host, to svc.Frontend, want ...string) {
	t.Helper()
	Eventually(t, func() error {
		got := map[string]bool{}
		for range 30 {
			answer, err := from.Ask(to, 5*Glance())
			if timeout, _ := err.(interface{ Timeout() bool }); err != nil && (len(want) > 0 || timeout != nil && timeout.Timeout()) {
				return fmt.Errorf("%s to %s: %w", from.Name, to, err)
			} else if err == nil {
				got[answer.Server] = true
			}
		}
		if names := slices.Sorted(maps.Keys(got)); !slices.Equal(names, want) {
			return fmt.Errorf("%s to %s: answered by %v, want %v", from.Name, to, names, want)
		}
		return nil
	})
}

// Query sends one DNS query over "udp" or "tcp", which must be answered.
func Query(t testing.TB, from *lab.Host, server netip.Addr, protocol, name string, kind uint16) (reply *dns.Msg) {
	t.Helper()
	client := dns.Client{Net: protocol, Timeout: Patience()}
	Check(t, from.Do(func() (err error) {
		reply, _, err = client.Exchange(new(dns.Msg).SetQuestion(dns.Fqdn(name), kind), netip.AddrPortFrom(server, 53).String())
		return err
	}))
	return reply
}

// Resolve waits until a name has an address, and returns all that it has, IPv4 first.
func Resolve(t testing.TB, from *lab.Host, server netip.Addr, name string) (addrs []netip.Addr) {
	t.Helper()
	Eventually(t, func() error {
		for _, kind := range []uint16{dns.TypeA, dns.TypeAAAA} {
			for _, record := range Query(t, from, server, "udp", name, kind).Answer {
				switch r := record.(type) {
				case *dns.A:
					addrs = append(addrs, kernel.Addr(r.A))
				case *dns.AAAA:
					addrs = append(addrs, kernel.Addr(r.AAAA))
				}
			}
		}
		if len(addrs) == 0 {
			return fmt.Errorf("%s has no address", name)
		}
		return nil
	})
	return addrs
}
