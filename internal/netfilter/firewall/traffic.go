package firewall

import (
	"errors"
	"net/netip"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"twill/svc"
)

// trafficMemory is how long a frontend's counts outlast its last packet.
const trafficMemory = time.Hour

// mostCounted is how many frontends have counts. The kernel sizes a new set's hash table by the low 16
// bits of its limit, so with these clear an idle node's is tiny.
const mostCounted = 1 << 17

// trafficRules count for each frontend that is in use. Packets make the elements, so services that
// are idle cost nothing. Connections are counted where only their first packet passes; bytes cost
// every packet of the node a look-up, and are counted only if that is asked for.
func (f *Firewall) trafficRules(t *table, family family, frontends *set) {
	counting := func(name string, key []field) clause {
		counts := t.pin(name+family.suffix, key...)
		counts.learned, counts.limit = true, mostCounted
		loaded, _ := load(firstRegister, key...)
		return joined([]clause{family.only(), member(frontends, key...), loaded, {&expr.Dynset{
			Operation: unix.NFT_DYNSET_OP_UPDATE, SetName: counts.name, SrcRegKey: firstRegister, Timeout: trafficMemory, Exprs: []expr.Any{&expr.Counter{}},
		}}})
	}
	connections := counting("connections", family.frontend())
	t.rule("sources-prerouting", "count the connection", connections)
	t.rule("sources-output", "count the connection", connections)
	if f.config.CountBytes {
		packets := counting("traffic", family.original())
		t.rule("count-input", "count what stays", packets)
		t.rule("count-postrouting", "count what leaves", linkName(expr.MetaKeyOIFNAME, expr.CmpOpNeq, "lo"), packets)
	}
}

// Traffic is what a frontend has carried since it was last idle for an hour, in both directions.
type Traffic struct{ Connections, Packets, Bytes uint64 }

// ReadTraffic returns the counts of the frontends that are in use. Any goroutine may call it.
func ReadTraffic() (map[svc.Frontend]Traffic, error) {
	all := map[svc.Frontend]Traffic{}
	for _, name := range []string{"connections", "traffic"} {
		for _, family := range []netip.Addr{netip.IPv4Unspecified(), netip.IPv6Unspecified()} {
			elements, err := readElements(&nftables.Set{Table: &newTable(sharedTable).Table, Name: name + suffixOf(family)})
			if err != nil && !errors.Is(err, unix.ENOENT) {
				return nil, explain("read the services' counters", err)
			}
			for _, e := range elements {
				frontend, ok := parseFrontend(e.Key)
				if !ok || e.Counter == nil {
					continue
				}
				t := all[frontend]
				if name == "connections" {
					t.Connections = e.Counter.Packets
				} else {
					t.Packets, t.Bytes = e.Counter.Packets, e.Counter.Bytes
				}
				all[frontend] = t
			}
		}
	}
	return all, nil
}
