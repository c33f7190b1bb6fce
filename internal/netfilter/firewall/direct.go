package firewall

import (
	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"twill/internal/netfilter/nftable"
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
	t.Chain("direct", "hide", "show")
	for _, at := range []struct {
		name string
		hook *nftables.ChainHook
		ipvs nftables.ChainPriority
	}{
		{"forward", nftables.ChainHookForward, priorityIPVSForwardedReply},
		{"input", nftables.ChainHookInput, priorityIPVSReply},
	} {
		t.Hook("hide-"+at.name, nftables.ChainTypeFilter, at.hook, at.ipvs-1)
		t.Hook("show-"+at.name, nftables.ChainTypeFilter, at.hook, at.ipvs+1)
		for _, family := range f.families {
			t.Rule("hide-"+at.name, "a reply from a pod", podReply(family), nftable.Jump("direct"))
		}
		t.Rule("show-"+at.name, "it has passed IPVS", isReply(), nftable.Sport().Equals(0, 0), nftable.Jump("show"))
	}
	for _, family := range f.families {
		virtual := t.Set("virtual" + family.suffix)
		byProtocol(t, "direct", "the reply to a direct connection",
			family.Only(),
			// Where conntrack has picked a connection up from the endpoint's side, its replies are the client's packets.
			// This comes first, since nft lists the rule's protocol as a part of this port.
			virtual.Lacks(family.frontend()...),
			virtual.Lacks(family.original()...),
			nftable.Jump("hide"))
	}
	for _, p := range protocols {
		t.Rule("hide", "IPVS must not take it for a service's",
			nftable.Protocol().Equals(p.Number()), setSourcePort(nftable.Constant(nftables.TypeInetService, []byte{0, 0})))
		t.Rule("show", "give its port back", nftable.Protocol().Equals(p.Number()), setSourcePort(replyPort()))
	}
}

// podReply matches the replies of untranslated connections to the pod network.
func podReply(f family) nftable.Clause {
	// The subnet's first two addresses are the node's, where any program may have a virtual server.
	own := f.OriginalDaddr.Leading(f.subnet.Addr().BitLen() - 1)
	return nftable.Join(
		isReply(), f.Only(), f.OriginalDaddr.Within(f.network), own.Compare(expr.CmpOpNeq, f.subnet.Addr().AsSlice()),
		notDNAT(), // NAT puts the source of its own replies right.
	)
}

// ctReply is conntrack's number for the direction of replies.
const ctReply = 1

func isReply() nftable.Clause {
	return nftable.Conntrack(nftables.TypeCTDir, expr.CtKeyDIRECTION).Equals(ctReply)
}

func notDNAT() nftable.Clause {
	return nftable.Conntrack(nftables.TypeCTStatus, expr.CtKeySTATUS).Bits(nftable.StatusDNAT).Equals(nftable.HostOrder(0)...)
}

// replyPort is the port from which the connection's replies come.
func replyPort() nftable.Field {
	return nftable.Field{Kind: nftables.TypeInetService, Load: func(r uint32) nftable.Clause {
		return nftable.Clause{&expr.Ct{Key: expr.CtKeyPROTOSRC, Direction: ctReply, Register: r}}
	}}
}

// setSourcePort leaves the checksum as it is.
func setSourcePort(port nftable.Field) nftable.Clause {
	return append(port.Load(nftable.FirstRegister), &expr.Payload{
		OperationType:  expr.PayloadWrite,
		SourceRegister: nftable.FirstRegister,
		Base:           expr.PayloadBaseTransportHeader,
		Len:            port.Kind.Bytes,
	})
}
