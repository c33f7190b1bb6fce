package udp

import (
	"bytes"
	"net/netip"
	"os"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"twill/backend"
	"twill/internal/lab/labtest"
	"twill/subnet"
)

func TestMain(m *testing.M) { labtest.Main(m) }

func packetTo(dst netip.Addr, size int) []byte {
	p := make([]byte, size)
	if dst.Is4() {
		p[0] = 0x45
		copy(p[16:], dst.AsSlice())
	} else {
		p[0] = 0x60
		copy(p[24:], dst.AsSlice())
	}
	return p
}

func TestPeerTableAgreesWithALinearSearch(t *testing.T) {
	addr := rapid.Custom(func(t *rapid.T) netip.Addr {
		last := rapid.Byte().Draw(t, "last")
		if rapid.Bool().Draw(t, "is4") {
			return netip.AddrFrom4([4]byte{10, 3: last})
		}
		return netip.AddrFrom16([16]byte{0xfd, 15: last})
	})
	block := rapid.Custom(func(t *rapid.T) subnet.Block {
		a := addr.Draw(t, "subnet")
		return subnet.Block{Subnet: netip.PrefixFrom(a, a.BitLen()-rapid.IntRange(4, 7).Draw(t, "size")).Masked(), PublicIP: addr.Draw(t, "node")}
	})
	rapid.Check(t, func(t *rapid.T) {
		var (
			table peerTable
			model []subnet.Block
		)
		table.replace([]netip.Prefix{netip.MustParsePrefix("10.1.0.0/24")}, nil)
		for range 30 {
			b := block.Draw(t, "peer")
			model = slices.DeleteFunc(model, func(m subnet.Block) bool { return m.Subnet == b.Subnet })
			if rapid.Bool().Draw(t, "add") {
				model = append(model, b)
				table.update(nil, []subnet.Block{b})
			} else {
				table.update([]subnet.Block{b}, nil)
			}
			probe, want := addr.Draw(t, "probe"), subnet.Block{}
			for _, m := range model {
				if m.Subnet.Contains(probe) && m.Subnet.Bits() > want.Subnet.Bits() {
					want = m
				}
			}
			if got, _ := table.nodeFor(packetTo(probe, 40)); got != want.PublicIP {
				t.Fatalf("the node for %s is %s, want %s", probe, got, want.PublicIP)
			}
			own, _ := table.admitted(probe)
			if got, want := own != nil, slices.ContainsFunc(model, func(m subnet.Block) bool { return m.PublicIP == probe }); got != want {
				t.Fatalf("%s is admitted: %t, want %t", probe, got, want)
			}
		}
	})
}

func FuzzDestination(f *testing.F) {
	f.Add(packetTo(netip.MustParseAddr("10.0.0.1"), 20))
	f.Add(packetTo(netip.MustParseAddr("fd00::1"), 40))
	f.Fuzz(func(t *testing.T, packet []byte) {
		if dst, ok := destination(packet); ok && !bytes.Contains(packet, dst.AsSlice()) {
			t.Fatalf("%s is not in %x", dst, packet)
		}
	})
}

// A sink notes the sizes of the packets that are written to it.
type sink struct{ sizes []int }

func (s *sink) Write(buffers [][]byte, offset int) (int, error) {
	for _, b := range buffers {
		s.sizes = append(s.sizes, len(b)-offset)
	}
	return 0, nil
}

func (*sink) Read([][]byte, []int, int) (int, error) { return 0, os.ErrClosed }
func (*sink) File() *os.File                         { return nil }
func (*sink) Close() error                           { return nil }

// The node is its own peer here, so one read's packets go out of a real socket and back into it.
func TestPacketsCrossASocketWholeAndWithoutAllocation(t *testing.T) {
	for _, tc := range [][2]string{{"127.0.0.1", "10.1.0.0/24"}, {"::1", "fd00::/64"}} {
		for _, segments := range []bool{true, false} {
			self, own := netip.MustParseAddr(tc[0]), netip.MustParsePrefix(tc[1])
			var sockets socketSets
			labtest.Check(t, labtest.Namespace(t).Do(func() (err error) {
				sockets, err = listen(backend.Underlay{subnet.FamilyOf(self): {Addr: self}}, 8285, 1)
				return err
			}))
			defer sockets.close()
			s, peers, written := sockets.all()[0], new(peerTable), &sink{make([]int, 0, maxSplit)}
			s.segments = s.segments && segments
			peers.replace([]netip.Prefix{own}, []subnet.Block{{Subnet: own, PublicIP: self}})
			out, in := newOutbound(peers, sockets[0], 8285, 1472), newInbound(peers, written)
			want := append(slices.Repeat([]int{1400}, 69), 100) // more than one send may hold
			for i, size := range want {
				out.sizes[i] = copy(out.buffers[i], packetTo(own.Addr().Next(), size))
			}
			allocations := testing.AllocsPerRun(20, func() {
				written.sizes = written.sizes[:0]
				for out.send(len(want)); len(written.sizes) < len(want); {
					labtest.Check(t, in.receive(s))
				}
			})
			if allocations != 0 || !slices.Equal(written.sizes, want) {
				t.Errorf("over %s, segments %t: %v allocations, and packets of %v", self, segments, allocations, written.sizes)
			}
		}
	}
}

// A tap passes packets on to a real TUN queue, whose coalescing reads their headers, and keeps copies.
type tap struct {
	queue
	packets [][]byte
}

func (t *tap) Write(buffers [][]byte, offset int) (int, error) {
	for _, b := range buffers {
		t.packets = append(t.packets, bytes.Clone(b[offset:]))
	}
	return t.queue.Write(buffers, offset)
}

func FuzzInbound(f *testing.F) {
	labtest.NeedTUN(f)
	device := new(tap)
	labtest.Check(f, labtest.Namespace(f).Do(func() error {
		a, err := attach(1, 1)
		if err == nil {
			device.queue = a.writers[0]
			f.Cleanup(a.close)
		}
		return err
	}))
	own, third, peer := netip.MustParsePrefix("10.1.0.0/24"), netip.MustParsePrefix("10.3.0.0/24"), netip.MustParseAddr("192.0.2.2")
	peers := new(peerTable)
	peers.replace([]netip.Prefix{own, netip.MustParsePrefix("fd00::/64")},
		[]subnet.Block{{Subnet: netip.MustParsePrefix("10.2.0.0/24"), PublicIP: peer}, {Subnet: third, PublicIP: peer.Next()}})
	in := newInbound(peers, device)
	for from := range byte(4) {
		segment := slices.Concat([]byte{0x45, 0, 0, 44, 0, 0, 0x40, 0, 64, 6, 0, 0, 10, from, 0, 2, 10, 1, 0, 2}, make([]byte, 12), []byte{0x50, 0x10}, make([]byte, 10))
		f.Add(bytes.Repeat(segment, 3), uint16(len(segment)))
	}
	f.Add(packetTo(netip.MustParseAddr("fd00::2"), 60), uint16(0))
	f.Fuzz(func(t *testing.T, data []byte, size uint16) {
		device.packets = nil
		in.take(peer, data[:min(len(data), largest)], int(size))
		in.flush()
		for _, packet := range device.packets {
			if dst, _ := destination(packet); dst.Is4() && (!own.Contains(dst) || own.Contains(source(packet)) || third.Contains(source(packet))) {
				t.Fatalf("let in a packet from %s to %s", source(packet), dst)
			}
		}
	})
}
