package firewall

import (
	"encoding/binary"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"twill/internal/node/layout"
	"twill/svc"
)

// AddIPVS adds the table twill-ipvs. It marks the packets of each route that IPVS serves, for the
// policy route that delivers them to the node, where IPVS can take them although no interface has
// their address. What IPVS cannot express is left to exceptions, as in AddDNAT.
func (f *Firewall) AddIPVS(serves func(*svc.Route) bool, exceptions func(*svc.Route) Translation) {
	t, marks := f.dnatTable("ipvs", exceptions), f.config.Marks
	t.refuseChain()
	t.hook("deliver", nftables.ChainTypeFilter, nftables.ChainHookPrerouting, priorityDeliver)
	t.hook("unmark", nftables.ChainTypeFilter, nftables.ChainHookInput, priorityUnmark)
	t.hook("leftover", nftables.ChainTypeFilter, nftables.ChainHookInput, priorityLeftover)
	// IPVS routes the translated packet afresh, and would follow the mark back into the node.
	t.rule("unmark", "the mark has done its work", clearMark(marks.Deliver|marks.Oversize))
	// The node's own packets need the local route too: for an endpoint on one of the node's
	// addresses, IPVS keeps the route that the packet came with. For any other, it sends the
	// packet through the output hook again, mark and all.
	t.hook("deliver-own", nftables.ChainTypeRoute, nftables.ChainHookOutput, priorityOwn)
	t.hook("unmark-own", nftables.ChainTypeFilter, nftables.ChainHookOutput, priorityUnmark)
	t.rule("unmark-own", "the mark has done its work", clearMark(marks.Deliver))
	for _, family := range f.families {
		virtual := t.pin("virtual"+family.suffix, family.frontend()...)
		isVirtual := joined([]clause{family.only(), member(virtual, family.frontend()...)})
		if family.number == unix.NFPROTO_IPV4 {
			t.rule("deliver", "IPVS cannot say 'too big' from an address that the node lacks",
				family.only(), f.oversized(), member(virtual, family.frontend()...), setMark(marks.Oversize), verdict(expr.VerdictAccept))
		}
		t.rule("deliver", "hand the packet to IPVS", isVirtual, setMark(marks.Deliver))
		t.rule("deliver-own", "hand the packet to IPVS", isVirtual, setMark(marks.Deliver))
		t.rule("leftover", "what IPVS passed on must not reach the node's sockets", isVirtual, isLocal(false, expr.CmpOpNeq), jump("refuse"))
		t.each(family, func(r *svc.Route, key string, emit func(element)) {
			if serves(r) {
				emit(element{set: virtual, key: key})
			}
		})
	}
	f.hideDirectReplies(t)
	f.tables = append(f.tables, t)
}

// oversized matches an IPv4 datagram from outside that is too large for a pod and may not be
// fragmented. TCP needs no such care, as the endpoint states its segment size; and a pod's packets
// that look too large are several that the kernel has yet to cut.
func (f *Firewall) oversized() clause {
	length := payload(nftables.TypeInetService, expr.PayloadBaseNetworkHeader, 2)
	dontFragment := []byte{0x40, 0}
	flags := masked(payload(nftables.TypeInetService, expr.PayloadBaseNetworkHeader, 6), dontFragment, []byte{0, 0})
	return joined([]clause{
		equal(protocol(), unix.IPPROTO_UDP),
		compare(length, expr.CmpOpGt, binary.BigEndian.AppendUint16(nil, uint16(f.config.MTU))),
		equal(flags, dontFragment...),
		linkName(expr.MetaKeyIIFNAME, expr.CmpOpNeq, layout.Bridge),
	})
}
