package firewall

import (
	"encoding/binary"
	"net"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"twill/svc"
)

// A clause is one match or statement of a rule. Each uses the registers from the first, and leaves
// nothing in them for the next.
type clause []expr.Any

const firstRegister = unix.NFT_REG32_00

// A field is a value of the packet, which can be part of a concatenation.
type field struct {
	kind nftables.SetDatatype
	load func(register uint32) clause
}

// words returns how many 32-bit registers the field takes.
func (f field) words() uint32 { return (f.kind.Bytes + 3) / 4 }

func meta(kind nftables.SetDatatype, key expr.MetaKey) field {
	return field{kind, func(r uint32) clause { return clause{&expr.Meta{Key: key, Register: r}} }}
}

func payload(kind nftables.SetDatatype, base expr.PayloadBase, offset uint32) field {
	return field{kind, func(r uint32) clause {
		return clause{&expr.Payload{Base: base, Offset: offset, Len: kind.Bytes, DestRegister: r}}
	}}
}

// conntrack reads the connection, in its original direction where that matters.
func conntrack(kind nftables.SetDatatype, key expr.CtKey) field {
	return field{kind, func(r uint32) clause { return clause{&expr.Ct{Key: key, Register: r}} }}
}

// dnatStatus is the bit of a connection's status that says that its destination is translated.
const dnatStatus = 1 << 5

func protocol() field { return meta(nftables.TypeInetProto, expr.MetaKeyL4PROTO) }
func mark() field     { return meta(nftables.TypeMark, expr.MetaKeyMARK) }
func sport() field    { return payload(nftables.TypeInetService, expr.PayloadBaseTransportHeader, 0) }
func dport() field    { return payload(nftables.TypeInetService, expr.PayloadBaseTransportHeader, 2) }

// A family is one address family's share of the node, and where its header keeps addresses.
type family struct {
	// suffix ends the names of the family's sets.
	suffix          string
	number          byte
	network, subnet netip.Prefix
	multicast       netip.Prefix

	saddr, daddr, originalDaddr field
}

func familyOf(network, subnet netip.Prefix) family {
	f := family{suffix: suffixOf(network.Addr()), number: unix.NFPROTO_IPV4, network: network, subnet: subnet, multicast: netip.MustParsePrefix("224.0.0.0/4")}
	kind, source, original := nftables.TypeIPAddr, uint32(12), expr.CtKeyDSTIP
	if network.Addr().Is6() {
		f.number, f.multicast = unix.NFPROTO_IPV6, netip.MustParsePrefix("ff00::/8")
		kind, source, original = nftables.TypeIP6Addr, 8, expr.CtKeyDSTIP6
	}
	f.saddr, f.daddr = payload(kind, expr.PayloadBaseNetworkHeader, source), payload(kind, expr.PayloadBaseNetworkHeader, source+kind.Bytes)
	f.originalDaddr = conntrack(kind, original)
	return f
}

func suffixOf(addr netip.Addr) string {
	if addr.Is4() {
		return "4"
	}
	return "6"
}

func (f family) holds(addr netip.Addr) bool { return addr.Is4() == f.network.Addr().Is4() }

// only starts a rule that reads the family's header.
func (f family) only() clause {
	return equal(meta(nftables.TypeNFProto, expr.MetaKeyNFPROTO), f.number)
}

// frontend is where the packet is going now, and original where its connection was first going.
func (f family) frontend() []field { return []field{f.daddr, protocol(), dport()} }

func (f family) original() []field {
	return []field{f.originalDaddr, protocol(), conntrack(nftables.TypeInetService, expr.CtKeyPROTODST)}
}

// endpoint is the packet's destination in the form that dnat takes.
func (f family) endpoint() []field { return []field{f.daddr, dport()} }

func typeOf(fields ...field) nftables.SetDatatype {
	if len(fields) == 1 {
		return fields[0].kind
	}
	kinds := make([]nftables.SetDatatype, len(fields))
	for i, f := range fields {
		kinds[i] = f.kind
	}
	return nftables.MustConcatSetType(kinds...)
}

// load puts fields side by side, and returns the next free register.
func load(register uint32, fields ...field) (clause, uint32) {
	var c clause
	for _, f := range fields {
		c = append(c, f.load(register)...)
		register += f.words()
	}
	return c, register
}

func compare(f field, op expr.CmpOp, value []byte) clause {
	return append(f.load(firstRegister), &expr.Cmp{Op: op, Register: firstRegister, Data: value})
}

func equal(f field, value ...byte) clause { return compare(f, expr.CmpOpEq, value) }

// masked is (f & mask) ^ flip.
func masked(f field, mask, flip []byte) field {
	return field{f.kind, func(r uint32) clause {
		return append(f.load(r), &expr.Bitwise{SourceRegister: r, DestRegister: r, Len: uint32(len(mask)), Mask: mask, Xor: flip})
	}}
}

func leading(f field, bits int) field {
	return masked(f, net.CIDRMask(bits, int(f.kind.Bytes)*8), make([]byte, f.kind.Bytes))
}

func within(f field, p netip.Prefix) clause {
	return equal(leading(f, p.Bits()), p.Masked().Addr().AsSlice()...)
}

func hostOrder(v uint32) []byte { return binary.NativeEndian.AppendUint32(nil, v) }

func hasBits(f field, bits uint32) clause {
	return equal(masked(f, hostOrder(bits), hostOrder(0)), hostOrder(bits)...)
}

func isNew() clause {
	state := masked(conntrack(nftables.TypeCTState, expr.CtKeySTATE), hostOrder(expr.CtStateBitNEW), hostOrder(0))
	return compare(state, expr.CmpOpNeq, hostOrder(0))
}

func linkName(key expr.MetaKey, op expr.CmpOp, name string) clause {
	return compare(meta(nftables.TypeIFName, key), op, append([]byte(name), make([]byte, unix.IFNAMSIZ-len(name))...))
}

// isLocal matches by whether the packet's source, or else its destination, is an address of the node.
func isLocal(source bool, op expr.CmpOp) clause {
	return clause{
		&expr.Fib{Register: firstRegister, FlagSADDR: source, FlagDADDR: !source, ResultADDRTYPE: true},
		&expr.Cmp{Op: op, Register: firstRegister, Data: hostOrder(unix.RTN_LOCAL)},
	}
}

func member(s *set, fields ...field) clause {
	c, _ := load(firstRegister, fields...)
	return append(c, &expr.Lookup{SourceRegister: firstRegister, SetName: s.name})
}

func nonMember(s *set, fields ...field) clause {
	c, _ := load(firstRegister, fields...)
	return append(c, &expr.Lookup{SourceRegister: firstRegister, SetName: s.name, Invert: true})
}

// mapped is the value that a map has for the fields. It must be the first of a concatenation.
func mapped(s *set, fields ...field) field {
	return field{s.data, func(r uint32) clause {
		c, _ := load(r, fields...)
		return append(c, &expr.Lookup{SourceRegister: r, DestRegister: r, IsDestRegSet: true, SetName: s.name})
	}}
}

func constant(kind nftables.SetDatatype, value []byte) field {
	return field{kind, func(r uint32) clause { return clause{&expr.Immediate{Register: r, Data: value}} }}
}

func setMeta(key expr.MetaKey, value field) clause {
	return append(value.load(firstRegister), &expr.Meta{Key: key, Register: firstRegister, SourceRegister: true})
}

func setMark(bits uint32) clause {
	return setMeta(expr.MetaKeyMARK, masked(mark(), hostOrder(^bits), hostOrder(bits)))
}

func clearMark(bits uint32) clause {
	return setMeta(expr.MetaKeyMARK, masked(mark(), hostOrder(^bits), hostOrder(0)))
}

func (f family) dnat(endpoint field) clause {
	return append(endpoint.load(firstRegister), &expr.NAT{
		Type: expr.NATTypeDestNAT, Family: uint32(f.number), Specified: true,
		RegAddrMin: firstRegister, RegProtoMin: firstRegister + f.daddr.words(),
	})
}

func verdict(kind expr.VerdictKind) clause { return clause{&expr.Verdict{Kind: kind}} }
func jump(chain string) clause             { return clause{&expr.Verdict{Kind: expr.VerdictJump, Chain: chain}} }

// The functions below write keys and values as the registers hold them: each part padded to a word.

func appendAddr(b []byte, addr netip.Addr) []byte {
	b, _ = addr.AppendBinary(b) // It never fails, and our addresses have no zone.
	return b
}

func appendPort(b []byte, port uint16) []byte { return append(b, byte(port>>8), byte(port), 0, 0) }

func appendFrontend(b []byte, f svc.Frontend) []byte {
	return appendPort(append(appendAddr(b, f.Addr.Addr()), f.Protocol.Number(), 0, 0, 0), f.Addr.Port())
}

func frontendKey(f svc.Frontend) string { return string(appendFrontend(make([]byte, 0, 24), f)) }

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

func joined(clauses []clause) []expr.Any { return slices.Concat(clauses...) }
