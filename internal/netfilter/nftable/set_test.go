package nftable_test

import (
	"net"
	"net/netip"
	"testing"

	"github.com/google/nftables"

	"twill/internal/lab/labtest"
	"twill/internal/netfilter/nftable"
)

func TestMain(m *testing.M) { labtest.Main(m) }

// A span is the ports from first to last.
type span struct{ first, last uint16 }

func port(p uint16) []byte { return []byte{byte(p >> 8), byte(p)} }

// blocking returns a table that drops what the node sends to the spans. With addresses, its set has two fields.
func blocking(addresses bool) *nftable.Table[span] {
	family := nftable.FamilyOf(netip.IPv4Unspecified())
	key := []nftable.Field{nftable.Dport()}
	if addresses {
		key = []nftable.Field{family.Daddr, nftable.Dport()}
	}
	t := nftable.NewTable[span]("test")
	blocked := t.Pin("blocked", key...)
	blocked.Intervals = true
	t.Hook("output", nftables.ChainTypeFilter, nftables.ChainHookOutput, 0)
	t.Rule("output", "block", family.Only(), nftable.Protocol().Equals(17), blocked.Has(key...), nftable.Drop())
	t.Content(func(s span, emit func(nftable.Element)) {
		first, last := port(s.first), port(s.last)
		if addresses {
			first = []byte{127, 0, 0, 0, first[0], first[1], 0, 0}
			last = []byte{127, 0, 0, 9, last[0], last[1], 0, 0}
		}
		emit(nftable.Element{Set: blocked, Key: nftable.Interval(first, last)})
	})
	return t
}

func wantBlocked(t *testing.T, spans ...span) {
	t.Helper()
	conn, err := net.ListenUDP("udp4", nil)
	labtest.Check(t, err)
	defer conn.Close()
	for _, p := range []uint16{1, 9, 10, 19, 20, 21, 29, 30, 255, 256, 59999, 60000, 65535} {
		want := false
		for _, s := range spans {
			want = want || s.first <= p && p <= s.last
		}
		_, err := conn.WriteToUDPAddrPort(nil, netip.AddrPortFrom(netip.MustParseAddr("127.0.0.1"), p))
		if blocked := err != nil; blocked != want {
			t.Errorf("with the spans %v, sending to port %d gives %v", spans, p, err)
		}
	}
}

func TestIntervalSetsMatchTheirRanges(t *testing.T) {
	for name, addresses := range map[string]bool{"one field": false, "two fields": true} {
		t.Run(name, func(t *testing.T) {
			labtest.Check(t, labtest.Namespace(t).Do(func() error {
				w, err := nftable.NewWriter[span](nftable.Inet(func(table string) bool { return table == "test" }))
				labtest.Check(t, err)
				defer w.Close()
				restart := func(spans ...span) (transactions uint32) {
					before, err := new(nftables.Conn).GetGen()
					labtest.Check(t, err)
					w.Use(blocking(addresses))
					labtest.Check(t, w.Sync(spans))
					wantBlocked(t, spans...)
					after, err := new(nftables.Conn).GetGen()
					labtest.Check(t, err)
					return after.ID - before.ID
				}
				restart(span{10, 19}, span{20, 20}, span{60000, 65535})
				labtest.Check(t, w.Update([]span{{20, 20}}, []span{{20, 255}, {0, 1}}))
				now := []span{{0, 1}, {10, 19}, {20, 255}, {60000, 65535}}
				wantBlocked(t, now...)
				if restart(now...) != 0 {
					t.Error("a restart with nothing changed wrote to the kernel")
				}
				restart(span{10, 29}, span{256, 59999})
				return nil
			}))
		})
	}
}
