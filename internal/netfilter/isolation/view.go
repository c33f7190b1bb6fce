package isolation

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"twill/internal/netfilter/nftable"
	"twill/internal/policy"
)

// A view is where the rules of one family read a connection's ends.
type view struct {
	nftable.Family
	// tracked is false for the packets that conntrack has no connection for. Each is judged as if it opened one.
	tracked              bool
	client, server, port nftable.Field
	// subnet is the node's.
	subnet netip.Prefix
}

// viewOf returns one for the family of the node's subnet. The reply's source is the server after any DNAT, in packets of both
// directions, and also where IPVS has rewritten them.
func viewOf(subnet netip.Prefix, tracked bool) view {
	f := nftable.FamilyOf(subnet.Addr())
	if !tracked {
		return view{Family: f, subnet: subnet, client: f.Saddr, server: f.Daddr, port: nftable.Dport()}
	}
	source := expr.CtKeySRCIP6
	if subnet.Addr().Is4() {
		source = expr.CtKeySRCIP
	}
	return view{
		Family:  f,
		subnet:  subnet,
		tracked: true,
		client:  nftable.Conntrack(f.Saddr.Kind, source),
		server:  nftable.ConntrackReply(f.Saddr.Kind, source),
		port:    nftable.ConntrackReply(nftables.TypeInetService, expr.CtKeyPROTOSRC),
	}
}

// ends returns the address of the pod that is judged in a direction, and that of the other end.
func (v view) ends(d policy.Direction) (pod, peer nftable.Field) {
	if d == policy.Egress {
		return v.client, v.server
	}
	return v.server, v.client
}

// context is what nft needs ahead of the view's addresses, to list them so that it can load them again.
func (v view) context() clause {
	if v.tracked {
		return nil
	}
	return v.Only()
}

// name completes that of a chain or a map.
func (v view) name(base string) string {
	if !v.tracked {
		base = "untracked-" + base
	}
	return named(base, v.Family)
}

// named completes the name of something that each family has.
func named(base string, f nftable.Family) string {
	if f.Number == unix.NFPROTO_IPV4 {
		return base + "4"
	}
	return base + "6"
}

// nodeIs returns the matches, any of which says that the node is the client, or else the server. The routing table
// knows all of its addresses at every moment, also those that float.
func (v view) nodeIs(client bool) (matches []clause) {
	// The tunnel has the subnet's first address, which IPv6 may call an anycast one, and not a local one.
	if first := v.subnet.Addr(); first.Is6() {
		end := map[bool]nftable.Field{true: v.client, false: v.server}[client]
		matches = append(matches, slices.Concat(v.Only(), end.Equals(first.AsSlice()...)))
	}
	if !v.tracked {
		return append(matches, nftable.IsLocal(client, expr.CmpOpEq))
	}
	return append(matches,
		slices.Concat(v.fromClient(), nftable.IsLocal(client, expr.CmpOpEq)),
		slices.Concat(direction().Equals(reply), nftable.IsLocal(!client, expr.CmpOpEq)))
}

// The directions of a connection's packets.
const original, reply = 0, 1

func direction() nftable.Field { return nftable.Conntrack(nftables.TypeCTDir, expr.CtKeyDIRECTION) }

// fromClient matches the packets that go the way of a connection's first.
func (v view) fromClient() clause {
	if !v.tracked {
		return nil
	}
	return direction().Equals(original)
}

func isProtocol(number byte) clause { return nftable.Protocol().Equals(number) }

// The types of ICMPv6 that a link needs.
const (
	listenerQuery          = 130
	routerSolicitation     = 133
	routerAdvertisement    = 134
	neighbourSolicitation  = 135
	neighbourAdvertisement = 136
	redirect               = 137
	listenerReport2        = 143
)

func isICMPv6(first, last byte) clause {
	kind := nftable.Payload(nftables.TypeICMP6Type, expr.PayloadBaseTransportHeader, 0)
	return slices.Concat(isProtocol(unix.IPPROTO_ICMPV6), kind.Between([]byte{first}, []byte{last}))
}

func key(addr netip.Addr) string { return string(addr.AsSlice()) }

func bigEndian(n uint16) []byte { return binary.BigEndian.AppendUint16(nil, n) }
