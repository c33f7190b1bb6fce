package offload

import (
	"bytes"
	"encoding/binary"
	"slices"
	"testing"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"
)

// slowSum is the checksum as its definition has it.
func slowSum(parts ...[]byte) uint16 {
	total := 0
	for word := range slices.Chunk(append(slices.Concat(parts...), 0), 2) {
		if len(word) == 2 {
			total += int(binary.BigEndian.Uint16(word))
			total = total>>16 + total&0xffff
		}
	}
	return uint16(total)
}

func TestSumAgreesWithItsDefinition(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		// Runs of 0xff make every addition carry.
		data := rapid.SliceOfN(rapid.OneOf(rapid.Just(byte(0xff)), rapid.Byte()), rapid.IntRange(0, 300).Draw(t, "least"), 300).Draw(t, "data")
		if got, want := sum(data), slowSum(data); got != int(want) {
			t.Fatalf("sum is %#x, want %#x", got, want)
		}
	})
}

// A flow builds sound packets, without the code under test.
type flow struct {
	v6, udp bool
	seq     uint32
	id      uint16
}

func (f flow) packet(payload []byte, flags byte) []byte {
	be := binary.BigEndian
	rest, protocol, at := slices.Concat([]byte{0, 1, 0, 2}, be.AppendUint32(nil, f.seq), []byte{0, 0, 0, 9, 0x60, flags, 1, 0, 0, 0, 0, 0, 1, 1, 1, 1}, payload), byte(6), 16
	if f.udp {
		rest, protocol, at = slices.Concat([]byte{0, 1, 0, 2}, be.AppendUint16(nil, uint16(8+len(payload))), []byte{0, 0}, payload), 17, 6
	}
	length := be.AppendUint16(nil, uint16(len(rest)))
	addrs := []byte{10, 1, 0, 2, 10, 2, 0, 2}
	ip := slices.Concat([]byte{0x45, 0}, be.AppendUint16(nil, uint16(20+len(rest))), be.AppendUint16(nil, f.id), []byte{0, 0, 64, protocol, 0, 0}, addrs)
	if be.PutUint16(ip[10:], ^slowSum(ip)); f.v6 {
		addrs = bytes.Repeat(addrs, 4)
		ip = slices.Concat([]byte{0x60, 0, 0, 0}, length, []byte{protocol, 64}, addrs)
	}
	if be.PutUint16(rest[at:], ^slowSum(addrs, []byte{0, protocol}, length, rest)); f.udp && be.Uint16(rest[at:]) == 0 {
		be.PutUint16(rest[at:], 0xffff)
	}
	return append(ip, rest...)
}

// drawTrain returns packets that follow each other, and the payload of them all.
func drawTrain(t *rapid.T, udp bool) (packets [][]byte, payload []byte) {
	f := flow{rapid.Bool().Draw(t, "v6"), udp, rapid.Uint32().Draw(t, "seq"), rapid.Uint16().Draw(t, "id")}
	size := rapid.IntRange(1, 40).Draw(t, "size")
	payload = rapid.SliceOfN(rapid.Byte(), size+1, mostJoined*size).Draw(t, "payload")
	for rest := payload; len(rest) > 0; f.id++ {
		n := min(size, len(rest))
		packets = append(packets, f.packet(rest[:n], ack|map[bool]byte{true: psh}[n == len(rest)]))
		rest, f.seq = rest[n:], f.seq+uint32(n)
	}
	return packets, payload
}

// join returns what would be written to the device.
func join(packets [][]byte) (written [][]byte) {
	r := Run{Kinds: Kinds{TCP: true, UDP: true}}
	for _, p := range packets {
		if p = bytes.Clone(p); !r.Add(p) {
			written = append(written, slices.Concat(r.Take()...))
			r.Add(p)
		}
	}
	return append(written, slices.Concat(r.Take()...))
}

func split(data []byte) (packets [][]byte) {
	s, ok := Split(data)
	for i := 0; ok && i < s.Count; i++ {
		header := make([]byte, s.HeaderSize)
		payload := s.Cut(i, header)
		packets = append(packets, append(header, payload...))
	}
	return packets
}

func TestSplitUndoesJoin(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		packets, _ := drawTrain(t, false)
		written := join(packets)
		if got := split(written[0]); len(written) != 1 || !slices.EqualFunc(got, packets, bytes.Equal) {
			t.Fatalf("%x became %d packets, and the first of them %x", packets, len(written), got)
		}
	})
}

func TestDatagramsAreJoined(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		packets, payload := drawTrain(t, true)
		written := join(packets)[0]
		if v := readVirtio(written); v.kind != unix.VIRTIO_NET_HDR_GSO_UDP_L4 || int(v.headerSize+v.segmentSize) != len(packets[0]) || !bytes.Equal(written[HeaderSize+v.headerSize:], payload) {
			t.Fatalf("%x became %x", packets, written)
		}
	})
}

// A joined packet's checksums are not checked again, so a damaged one must reach the kernel alone.
func TestDamageIsNotHidden(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		packets, _ := drawTrain(t, rapid.Bool().Draw(t, "udp"))
		damaged := rapid.SampledFrom(packets).Draw(t, "packet")
		damaged[rapid.IntRange(0, len(damaged)-1).Draw(t, "byte")] ^= 1 << rapid.IntRange(0, 7).Draw(t, "bit")
		alone := append(make([]byte, HeaderSize), damaged...)
		if written := join(packets); !slices.ContainsFunc(written, func(w []byte) bool { return bytes.Equal(w, alone) }) {
			t.Fatalf("%x is not among %x", damaged, written)
		}
	})
}

func TestWhatDoesNotFollowIsNotJoined(t *testing.T) {
	data := []byte("data")
	first := flow{seq: 100}.packet(data, ack)
	for name, second := range map[string][]byte{
		"a gap":           flow{seq: 105, id: 1}.packet(data, ack),
		"another id":      flow{seq: 104, id: 7}.packet(data, ack),
		"the end":         flow{seq: 104, id: 1}.packet(data, ack|fin),
		"a longer one":    flow{seq: 104, id: 1}.packet([]byte("longer"), ack),
		"no data":         flow{seq: 104, id: 1}.packet(nil, ack),
		"another family":  flow{seq: 104, v6: true}.packet(data, ack),
		"another variety": flow{id: 1, udp: true}.packet(data, 0),
	} {
		if len(join([][]byte{first, second})) != 2 {
			t.Errorf("%s was joined", name)
		}
	}
}

func FuzzSplit(f *testing.F) {
	f.Add(join([][]byte{flow{}.packet([]byte("ab"), ack), flow{seq: 2, id: 1}.packet([]byte("c"), ack)})[0])
	f.Add(append([]byte{1, 0, 0, 0, 0, 0, 20, 0, 6, 0}, flow{udp: true}.packet(nil, 0)...))
	f.Fuzz(func(t *testing.T, data []byte) {
		data = bytes.Clone(data[:min(len(data), Largest)])
		s, _ := Split(data)
		var payload []byte
		for _, p := range split(data) {
			payload = append(payload, p[s.HeaderSize:]...)
		}
		if payload != nil && !bytes.Equal(payload, s.Packet[s.HeaderSize:]) {
			t.Fatalf("the segments of %x hold %x", data, payload)
		}
	})
}

func FuzzJoin(f *testing.F) {
	f.Add(flow{}.packet([]byte("ab"), ack), flow{seq: 2, id: 1}.packet([]byte("c"), ack))
	f.Add(flow{v6: true, udp: true}.packet([]byte("ab"), 0), flow{v6: true, udp: true}.packet([]byte("c"), 0))
	f.Fuzz(func(t *testing.T, first, second []byte) {
		written := join([][]byte{first, second})
		if last := written[len(written)-1]; !bytes.HasSuffix(last, second[readVirtio(last).headerSize:]) {
			t.Fatalf("%x and %x became %x", first, second, written)
		}
	})
}
