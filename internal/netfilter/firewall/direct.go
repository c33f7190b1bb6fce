package firewall

import (
	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"twill/svc"
)

// hideDirectReplies keeps IPVS away from the replies of connections that were made straight to a pod.
//
// IPVS knows a reply by its addresses and ports alone. Once a client has reached a pod through a
// service, IPVS would give the service's address to all that the pod sends to that client's port, and
// a direct connection from the same port would hang. No rule can skip IPVS's hook, so the source port is
// 0 while the packet crosses it. Conntrack then gives the port back, and the checksum holds again.
//
// On input, the port comes back at the very priority where IPVS takes requests, and the hook that was
// registered last runs first. So a request to a virtual server must not be hidden.
func (f *Firewall) hideDirectReplies(t *table) {
	t.chain("hide", "show")
	for _, at := range []struct {
		name string
		hook *nftables.ChainHook
		ipvs nftables.ChainPriority
	}{{"forward", nftables.ChainHookForward, priorityIPVSForwardedReply}, {"input", nftables.ChainHookInput, priorityIPVSReply}} {
		t.hook("hide-"+at.name, nftables.ChainTypeFilter, at.hook, at.ipvs-1)
		t.hook("show-"+at.name, nftables.ChainTypeFilter, at.hook, at.ipvs+1)
		for _, family := range f.families {
			t.rule("hide-"+at.name, "the reply to a direct connection", directReply(family, t.sets["virtual"+family.suffix]), jump("hide"))
		}
		t.rule("show-"+at.name, "it has passed IPVS", isReply(), equal(sport(), 0, 0), jump("show"))
	}
	for _, p := range []svc.Protocol{svc.TCP, svc.UDP, svc.SCTP} {
		t.rule("hide", "IPVS must not take it for a service's", equal(protocol(), p.Number()), setSourcePort(constant(nftables.TypeInetService, []byte{0, 0})))
		t.rule("show", "give its port back", equal(protocol(), p.Number()), setSourcePort(replyPort()))
	}
}

func directReply(f family, virtual *set) clause {
	// The subnet's first two addresses are the node's, where any program may have a virtual server.
	own := leading(f.originalDaddr, f.subnet.Addr().BitLen()-1)
	return joined([]clause{
		isReply(), f.only(), within(f.originalDaddr, f.network), compare(own, expr.CmpOpNeq, f.subnet.Addr().AsSlice()),
		notDNAT(), // NAT puts the source of its own replies right.
		nonMember(virtual, f.original()...),
		// Where conntrack has picked a connection up from the endpoint's side, its replies are the client's packets.
		nonMember(virtual, f.frontend()...),
	})
}

// ctReply is conntrack's number for the direction of replies.
const ctReply = 1

func isReply() clause { return equal(conntrack(nftables.TypeCTDir, expr.CtKeyDIRECTION), ctReply) }

func notDNAT() clause {
	return equal(masked(conntrack(nftables.TypeCTStatus, expr.CtKeySTATUS), hostOrder(dnatStatus), hostOrder(0)), hostOrder(0)...)
}

// replyPort is the port from which the connection's replies come.
func replyPort() field {
	return field{nftables.TypeInetService, func(r uint32) clause {
		return clause{&expr.Ct{Key: expr.CtKeyPROTOSRC, Direction: ctReply, Register: r}}
	}}
}

// setSourcePort leaves the checksum as it is.
func setSourcePort(port field) clause {
	return append(port.load(firstRegister), &expr.Payload{
		OperationType: expr.PayloadWrite, SourceRegister: firstRegister, Base: expr.PayloadBaseTransportHeader, Len: port.kind.Bytes,
	})
}
