package fastpath

import (
	"fmt"
	"time"

	"github.com/cilium/ebpf/asm"
	"golang.org/x/sys/unix"
)

// trust is how long one packet that has passed the firewall speaks for those after it. It leaves a change of
// policy the rest of a second to reach the node.
const trust = time.Second / 2

// A direction is as a pod sees it.
type direction int16

const (
	out direction = iota
	in
)

// A flow's key is the pod's address and the other end's, in 16 bytes each, then their ports, the protocol and the IP version.
const keyAddrs, keyPorts, keyProtocol, keyVersion, keySize = 0, 32, 36, 37, 40

// Its value has three fields for each direction: until when it is trusted, the link that it leaves by, and the two MACs that it has there.
const valueSize, macsSize = 48, 12

func (d direction) until() int16 { return 8 * int16(d) }
func (d direction) link() int16  { return 16 + 4*int16(d) }
func (d direction) macs() int16  { return 24 + macsSize*int16(d) }

// What the programs keep on their stack.
const stackKey, stackFlags, stackIP, stackValue = -40, -48, -96, -144

// The fields of struct __sk_buff.
const skbProtocol, skbLink, skbStamp = 16, 40, 44

// Calls preserve these registers.
const skb, flow, ending = asm.R6, asm.R7, asm.R8

const (
	ethernetSize = 14
	// passOn leaves a packet to the next program, or the kernel.
	passOn = -1
)

// A family is where the fields of its IP header are.
type family struct {
	version, etherType                   int32 // The type's bytes are swapped, as a register has them.
	size, protocol, ttl, addrs, addrSize int16
}

func families() []family {
	return []family{
		{version: 4, etherType: 0x0008, size: 20, protocol: 9, ttl: 8, addrs: 12, addrSize: 4},
		{version: 6, etherType: 0xdd86, size: 40, protocol: 6, ttl: 7, addrs: 8, addrSize: 16},
	}
}

// A program is being written. Its functions are in the order of the instructions.
type program struct {
	code asm.Instructions
	// flows is the map's descriptor, and label waits for the next instruction.
	flows int
	label string
}

func (p *program) add(code ...asm.Instruction) {
	if p.label != "" {
		code[0], p.label = code[0].WithSymbol(p.label), ""
	}
	p.code = append(p.code, code...)
}

// write returns a program that runs body for the TCP and UDP packets of each family.
func write(flows int, d direction, prologue func(*program), body func(*program, direction, family)) asm.Instructions {
	p := &program{flows: flows}
	p.add(asm.Mov.Reg(skb, asm.R1))
	prologue(p)
	for _, f := range families() {
		next := fmt.Sprint("after-", f.version)
		p.add(asm.LoadMem(asm.R1, skb, skbProtocol, asm.Word), asm.JNE.Imm(asm.R1, f.etherType, next))
		p.parse(d, f)
		body(p, d, f)
		p.label = next
	}
	p.add(asm.Ja.Label("pass"))
	p.label = "pass"
	p.add(asm.Mov.Imm(asm.R0, passOn), asm.Return())
	return p.code
}

// entry is the program where a packet enters the node. It sends that of a trusted flow straight to the link
// that the flow leaves by, and stamps any other with its key's hash.
func entry(flows int, d direction) asm.Instructions {
	// No one else's stamp counts.
	unstamp := func(p *program) { p.add(asm.Mov.Imm(asm.R1, 0), asm.StoreMem(skb, skbStamp, asm.R1, asm.Word)) }
	return write(flows, d, unstamp, func(p *program, d direction, f family) {
		slow, forget := fmt.Sprint("slow-", f.version), fmt.Sprint("forget-", f.version)
		p.add(asm.JNE.Imm(ending, 0, forget))
		p.callMap(asm.FnMapLookupElem)
		p.add(
			asm.JEq.Imm(asm.R0, 0, slow), asm.Mov.Reg(flow, asm.R0),
			// The answers must have left by the link that this came in by.
			asm.LoadMem(asm.R1, flow, (1-d).link(), asm.Word), asm.LoadMem(asm.R2, skb, skbLink, asm.Word), asm.JNE.Reg(asm.R1, asm.R2, slow),
			asm.FnKtimeGetCoarseNs.Call(), asm.LoadMem(asm.R1, flow, d.until(), asm.DWord), asm.JGE.Reg(asm.R0, asm.R1, slow),
		)
		p.lowerTTL(f)
		p.callBytes(asm.FnSkbStoreBytes, 0, flow, d.macs(), macsSize, 0)
		redirect := map[direction]asm.BuiltinFunc{out: asm.FnRedirect, in: asm.FnRedirectPeer}[d]
		p.add(asm.LoadMem(asm.R1, flow, d.link(), asm.Word), asm.Mov.Imm(asm.R2, 0), redirect.Call(), asm.Return())

		// Conntrack must see a connection start and end, and the next one on these ports may be translated.
		p.label = forget
		p.callMap(asm.FnMapDeleteElem)
		p.add(asm.Ja.Label("pass"))

		p.label = slow
		p.hash(d)
		p.add(asm.StoreMem(skb, skbStamp, asm.R0, asm.Word), asm.Ja.Label("pass"))
	})
}

// exit is the program where a packet leaves the node. One whose stamp still fits has passed the firewall and was
// not translated, so its flow is trusted.
func exit(flows int, d direction) asm.Instructions {
	onlyStamped := func(p *program) { p.add(asm.LoadMem(asm.R1, skb, skbStamp, asm.Word), asm.JEq.Imm(asm.R1, 0, "pass")) }
	return write(flows, d, onlyStamped, func(p *program, d direction, f family) {
		found := fmt.Sprint("found-", f.version)
		p.hash(d)
		p.add(asm.LoadMem(asm.R1, skb, skbStamp, asm.Word), asm.JNE.Reg(asm.R0, asm.R1, "pass"))
		p.callMap(asm.FnMapLookupElem)
		p.add(asm.JNE.Imm(asm.R0, 0, found))
		p.zero(stackValue, valueSize)
		p.add(asm.Mov.Reg(asm.R3, asm.RFP), asm.Add.Imm(asm.R3, stackValue), asm.Mov.Imm(asm.R4, unix.BPF_NOEXIST))
		p.callMap(asm.FnMapUpdateElem)
		p.callMap(asm.FnMapLookupElem)
		p.add(asm.JEq.Imm(asm.R0, 0, "pass"))

		p.label = found
		p.add(asm.Mov.Reg(flow, asm.R0))
		p.callBytes(asm.FnSkbLoadBytes, 0, flow, d.macs(), macsSize, 0)
		p.add(
			asm.LoadMem(asm.R1, skb, skbLink, asm.Word), asm.StoreMem(flow, d.link(), asm.R1, asm.Word),
			asm.FnKtimeGetCoarseNs.Call(), asm.Add.Imm(asm.R0, int32(trust)), asm.StoreMem(flow, d.until(), asm.R0, asm.DWord), asm.Ja.Label("pass"),
		)
	})
}

// parse puts a packet's IP header and its key on the stack, and its SYN, FIN and RST flags in ending. It passes on
// all but whole TCP and UDP packets without IP options.
func (p *program) parse(d direction, f family) {
	const portsSize, tcpFlags, synFinRst, fragmentBits = 4, 13, 0x07, 0xff3f
	// Without CAP_PERFMON, the verifier does not count what a call writes to the stack as written.
	p.zero(stackIP, -stackIP)
	p.callBytes(asm.FnSkbLoadBytes, ethernetSize, asm.RFP, stackIP, f.size+portsSize, 0)
	if f.version == 4 {
		p.add(
			asm.LoadMem(asm.R1, asm.RFP, stackIP, asm.Byte), asm.JNE.Imm(asm.R1, 0x45, "pass"),
			asm.LoadMem(asm.R1, asm.RFP, stackIP+6, asm.Half), asm.JSet.Imm(asm.R1, fragmentBits, "pass"),
		)
	}
	keyed := fmt.Sprint("key-", f.version)
	p.add(
		asm.Mov.Imm(ending, 0), asm.LoadMem(asm.R1, asm.RFP, stackIP+f.protocol, asm.Byte),
		asm.JEq.Imm(asm.R1, unix.IPPROTO_UDP, keyed), asm.JNE.Imm(asm.R1, unix.IPPROTO_TCP, "pass"),
	)
	p.callBytes(asm.FnSkbLoadBytes, ethernetSize+f.size+tcpFlags, asm.RFP, stackFlags, 1, 0)
	p.add(asm.LoadMem(ending, asm.RFP, stackFlags, asm.Byte), asm.And.Imm(ending, synFinRst))

	p.label = keyed
	// The pod is the source on the way out, and the destination on the way in.
	for side, place := range []int16{int16(d), 1 - int16(d)} {
		for i := int16(0); i < f.addrSize; i += 4 {
			p.move(stackKey+keyAddrs+16*place+i, stackIP+f.addrs+f.addrSize*int16(side)+i, asm.Word)
		}
		p.move(stackKey+keyPorts+2*place, stackIP+f.size+2*int16(side), asm.Half)
	}
	p.move(stackKey+keyProtocol, stackIP+f.protocol, asm.Byte)
	p.add(asm.StoreImm(asm.RFP, stackKey+keyVersion, int64(f.version), asm.Byte))
}

// lowerTTL leaves a packet whose TTL is spent to the kernel, which answers it.
func (p *program) lowerTTL(f family) {
	p.add(
		asm.LoadMem(asm.R1, asm.RFP, stackIP+f.ttl, asm.Byte), asm.JLE.Imm(asm.R1, 1, "pass"),
		asm.Sub.Imm(asm.R1, 1), asm.StoreMem(asm.RFP, stackIP+f.ttl, asm.R1, asm.Byte),
	)
	if f.version == 6 {
		p.callBytes(asm.FnSkbStoreBytes, ethernetSize+f.protocol, asm.RFP, stackIP+f.protocol, 2, unix.BPF_F_RECOMPUTE_CSUM)
		return
	}
	// The checksum follows the TTL and the protocol. It rises by as much as they fall, with the carry added back.
	checksum := stackIP + f.ttl + 2
	p.add(
		asm.LoadMem(asm.R1, asm.RFP, checksum, asm.Half), asm.Add.Imm(asm.R1, 1),
		asm.Mov.Reg(asm.R2, asm.R1), asm.Add.Imm(asm.R2, 1), asm.RSh.Imm(asm.R2, 16), asm.Add.Reg(asm.R1, asm.R2), asm.StoreMem(asm.RFP, checksum, asm.R1, asm.Half),
	)
	p.callBytes(asm.FnSkbStoreBytes, ethernetSize+f.ttl, asm.RFP, stackIP+f.ttl, 4, 0)
}

// hash leaves 16 bits of the key's and the direction's hash in R0, which are never 0.
func (p *program) hash(d direction) {
	const goldenRatio = -0x61c8864680b583eb
	p.add(asm.Mov.Imm(asm.R0, int32(d)), asm.LoadImm(asm.R2, goldenRatio, asm.DWord))
	for i := int16(0); i < keySize; i += 8 {
		// A product's high bits depend on all of its factor, and the swap brings them down again.
		p.add(asm.HostTo(asm.BE, asm.R0, asm.DWord), asm.LoadMem(asm.R1, asm.RFP, stackKey+i, asm.DWord), asm.Xor.Reg(asm.R0, asm.R1), asm.Mul.Reg(asm.R0, asm.R2))
	}
	p.add(asm.RSh.Imm(asm.R0, 48), asm.Or.Imm(asm.R0, 1))
}

func (p *program) callMap(call asm.BuiltinFunc) {
	p.add(asm.LoadMapPtr(asm.R1, p.flows), asm.Mov.Reg(asm.R2, asm.RFP), asm.Add.Imm(asm.R2, stackKey), call.Call())
}

// callBytes copies between the packet and memory, and passes the packet on if that fails.
func (p *program) callBytes(call asm.BuiltinFunc, inPacket int16, base asm.Register, offset, size int16, flags int32) {
	p.add(
		asm.Mov.Reg(asm.R1, skb), asm.Mov.Imm(asm.R2, int32(inPacket)), asm.Mov.Reg(asm.R3, base), asm.Add.Imm(asm.R3, int32(offset)),
		asm.Mov.Imm(asm.R4, int32(size)), asm.Mov.Imm(asm.R5, flags), call.Call(), asm.JNE.Imm(asm.R0, 0, "pass"),
	)
}

func (p *program) zero(at, size int16) {
	p.add(asm.Mov.Imm(asm.R1, 0))
	for i := int16(0); i < size; i += 8 {
		p.add(asm.StoreMem(asm.RFP, at+i, asm.R1, asm.DWord))
	}
}

func (p *program) move(to, from int16, size asm.Size) {
	p.add(asm.LoadMem(asm.R1, asm.RFP, from, size), asm.StoreMem(asm.RFP, to, asm.R1, size))
}
