package engines

import (
	"bytes"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/google/nftables"

	"twill/internal/netfilter/nftable"
	"twill/svc"
)

// The first release kept an IPv6 client's address and port in one map.
func TestIPv6ClientsKeepTheirEndpointsOverAnUpgrade(t *testing.T) {
	endpoint, client := netip.MustParseAddrPort("[fd00:10:244:1::2]:80"), netip.MustParseAddr("2001:db8::7")
	routes := []*svc.Route{{
		Frontend:        svc.Frontend{Addr: netip.MustParseAddrPort("[fd00:10:96::1]:80"), Protocol: svc.TCP},
		Targets:         []svc.Target{{Addr: endpoint, Weight: 1}},
		AffinitySeconds: 600,
	}}
	inNode(t, "nftables", func(n *node) {
		must(t, n.open())
		must(t, n.engine.Sync(routes))
		table := &nftables.Table{Name: "twill-nftables", Family: nftables.TableFamilyINet}
		pools, err := nftable.ReadElements(table.Name, "anyone6-pools")
		must(t, err)
		key, port := slices.Concat(client.AsSlice(), pools[0].Val), []byte{0, 80}
		conn := new(nftables.Conn)
		conn.DelTable(table)
		conn.AddTable(table)
		must(t, conn.AddSet(&nftables.Set{
			Table:      table,
			Name:       "chosen6",
			KeyType:    nftables.MustConcatSetType(nftables.TypeIP6Addr, nftables.TypeClassID),
			DataType:   nftables.MustConcatSetType(nftables.TypeIP6Addr, nftables.TypeInetService),
			IsMap:      true,
			Dynamic:    true,
			HasTimeout: true,
		}, []nftables.SetElement{{
			Key:     key,
			Val:     slices.Concat(endpoint.Addr().AsSlice(), port, []byte{0, 0}),
			Timeout: 10 * time.Minute,
		}}))
		must(t, conn.Flush())

		must(t, n.open())
		must(t, n.engine.Sync(routes))
		for name, want := range map[string][]byte{"chosen6-address": endpoint.Addr().AsSlice(), "chosen6-port": port} {
			got, err := nftable.ReadElements(table.Name, name)
			must(t, err)
			if len(got) != 1 || !bytes.Equal(got[0].Key, key[4:]) || !bytes.Equal(got[0].Val, want) || got[0].Expires == 0 {
				t.Errorf("%s holds %+v, want %x for %x until it expires", name, got, want, key[4:])
			}
		}
	})
}
