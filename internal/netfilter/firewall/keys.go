package firewall

import (
	"encoding/binary"
	"net/netip"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"twill/internal/netfilter/nftable"
	"twill/svc"
)

// A family is one address family's share of the node.
type family struct {
	nftable.Family
	// suffix ends the names of the family's sets.
	suffix                     string
	network, subnet, multicast netip.Prefix
}

func familyOf(network, subnet netip.Prefix) family {
	multicast := netip.MustParsePrefix("224.0.0.0/4")
	if network.Addr().Is6() {
		multicast = netip.MustParsePrefix("ff00::/8")
	}
	return family{nftable.FamilyOf(network.Addr()), suffixOf(network.Addr()), network, subnet, multicast}
}

func suffixOf(addr netip.Addr) string {
	if addr.Is4() {
		return "4"
	}
	return "6"
}

// frontend is where the packet is going now.
func (f family) frontend() []nftable.Field {
	return []nftable.Field{f.Daddr, nftable.Protocol(), nftable.Dport()}
}

// original is where the packet's connection was first going. A rule that reads it names one protocol.
func (f family) original() []nftable.Field {
	port := nftable.Conntrack(nftables.TypeInetService, expr.CtKeyPROTODST)
	return []nftable.Field{f.OriginalDaddr, nftable.Protocol(), port}
}

// protocols are those that a frontend may have.
var protocols = []svc.Protocol{svc.TCP, svc.UDP, svc.SCTP}

// byProtocol adds a rule once for each protocol. nft knows the type of a connection's
// port only in a rule that names its protocol. It would list any other, and then refuse the whole saved ruleset.
func byProtocol(t *table, chain, purpose string, clauses ...nftable.Clause) {
	for _, p := range protocols {
		t.Rule(chain, purpose, nftable.Protocol().Equals(p.Number()), nftable.Join(clauses...))
	}
}

// endpoint is the packet's destination in the form that DNAT takes.
func (f family) endpoint() []nftable.Field { return []nftable.Field{f.Daddr, nftable.Dport()} }

// FrontendElement returns the set of the shared table that lists a frontend, and its key there.
func FrontendElement(f svc.Frontend) (set string, key []byte) {
	return "frontends" + suffixOf(f.Addr.Addr()), appendFrontend(nil, f)
}

// The functions below write keys and values as the registers hold them: each part padded to a word.

func appendAddr(b []byte, addr netip.Addr) []byte {
	b, _ = addr.AppendBinary(b) // It never fails, and our addresses have no zone.
	return b
}

func appendPort(b []byte, port uint16) []byte { return append(b, byte(port>>8), byte(port), 0, 0) }

func appendFrontend(b []byte, f svc.Frontend) []byte {
	return appendPort(append(appendAddr(b, f.Addr.Addr()), f.Protocol.Number(), 0, 0, 0), f.Addr.Port())
}

// The lengths of a frontend's key in each family.
const frontendKey4, frontendKey6 = 12, 24

func frontendKey(f svc.Frontend) string {
	return string(appendFrontend(make([]byte, 0, frontendKey6), f))
}

func endpointValue(e netip.AddrPort) string {
	return string(appendPort(appendAddr(make([]byte, 0, 20), e.Addr()), e.Port()))
}

func parseFrontend(key []byte) (svc.Frontend, bool) {
	split := max(len(key)-8, 0)
	addr, ok := netip.AddrFromSlice(key[:split])
	if !ok {
		return svc.Frontend{}, false
	}
	p, ok := svc.ProtocolOf(key[split])
	return svc.Frontend{Addr: netip.AddrPortFrom(addr, binary.BigEndian.Uint16(key[split+4:])), Protocol: p}, ok
}

func parseEndpoint(value []byte) (netip.AddrPort, bool) {
	split := max(len(value)-4, 0)
	addr, ok := netip.AddrFromSlice(value[:split])
	if !ok {
		return netip.AddrPort{}, false
	}
	return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(value[split:])), true
}
