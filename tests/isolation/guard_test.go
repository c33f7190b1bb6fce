package isolation

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/internal/ipmath"
	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/subnet"
	"twill/svc"
)

const sinkPort = 7000

func be16(n int) []byte { return binary.BigEndian.AppendUint16(nil, uint16(n)) }

func checksum(data []byte) []byte {
	var sum int
	for pair := range slices.Chunk(data, 2) {
		sum += int(binary.BigEndian.Uint16(append(slices.Clone(pair), 0)))
	}
	for sum > 0xffff {
		sum = sum>>16 + sum&0xffff
	}
	return be16(^sum)
}

// packet returns an Ethernet type and an IP packet. The payload's checksum is filled in at an offset.
func packet(from, to netip.Addr, protocol byte, payload []byte, checksumAt int) []byte {
	addrs := slices.Concat(from.AsSlice(), to.AsSlice())
	copy(payload[checksumAt:], checksum(slices.Concat(addrs, []byte{0, protocol}, be16(len(payload)), payload)))
	if from.Is6() {
		return slices.Concat(be16(unix.ETH_P_IPV6), []byte{0x60, 0, 0, 0}, be16(len(payload)), []byte{protocol, 255}, addrs, payload)
	}
	header := slices.Concat([]byte{0x45, 0}, be16(20+len(payload)), []byte{0, 0, 0, 0, 64, protocol, 0, 0}, addrs)
	copy(header[10:], checksum(header))
	return slices.Concat(be16(unix.ETH_P_IP), header, payload)
}

func datagram(from, to netip.Addr, text string) []byte {
	return packet(from, to, unix.IPPROTO_UDP, slices.Concat(be16(sinkPort), be16(sinkPort), be16(8+len(text)), be16(0), []byte(text)), 6)
}

func linkOf(t *testing.T, h *lab.Host, name string) (link netlink.Link) {
	labtest.Check(t, h.Do(func() (err error) { link, err = netlink.LinkByName(name); return err }))
	return link
}

func macOf(t *testing.T, h *lab.Host, name string) []byte {
	return linkOf(t, h, name).Attrs().HardwareAddr
}

// send puts a frame on a pod's link as it is.
func send(t *testing.T, from *lab.Pod, parts ...[]byte) {
	index := linkOf(t, from.Host, "eth0").Attrs().Index
	labtest.Check(t, from.Do(func() error {
		fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW, 0)
		if err != nil {
			return err
		}
		defer func() { _ = unix.Close(fd) }()
		return unix.Sendto(fd, slices.Concat(parts...), 0, &unix.SockaddrLinklayer{Ifindex: index})
	}))
}

func linkLocal(t *testing.T, p *lab.Pod) netip.Addr {
	return netip.MustParsePrefix(strings.Fields(labtest.Sh(t, p.Host, "ip -6 -br address show dev eth0 scope link"))[2]).Addr()
}

// forge has the stranger beside the server try each trick once, and returns their names.
func (w *trio) forge(t *testing.T, sender *net.UDPConn) (tricks []string) {
	forger, node := w.strangers[0], w.Nodes[0]
	own, servers, everyone := macOf(t, forger.Host, "eth0"), macOf(t, w.server.Host, "eth0"), slices.Repeat([]byte{0xff}, 6)
	trick := func(name string) string {
		tricks = append(tricks, name)
		return name
	}
	for family, to := range w.server.Addrs {
		named := func(name string) string { return trick(fmt.Sprint(name, " in family ", family)) }
		neighbour, s := w.admitted[0].Addrs[family], labtest.Ready(t, node).Subnets[family]
		send(t, forger, servers, own, datagram(neighbour, to, named("as the neighbour")))
		send(t, forger, servers, own, datagram(w.admitted[1].Addrs[family], to, named("as a distant pod")))
		send(t, forger, servers, own, datagram(subnet.Gateway(s), to, named("as the node")))
		send(t, forger, servers, own, be16(unix.ETH_P_8021Q), be16(0), datagram(forger.Addrs[family], to, named("in VLAN 0")))
		if family == 0 {
			send(t, forger, everyone, own, datagram(forger.Addrs[0], ipmath.Last(s), trick("to the subnet")))
			send(t, forger, everyone, own, datagram(forger.Addrs[0], netip.MustParseAddr("255.255.255.255"), trick("to all hosts")))
		}
	}
	send(t, forger, servers, own, datagram(linkLocal(t, forger), linkLocal(t, w.server), trick("link-local")))
	send(t, forger, everyone, own, datagram(forger.Addrs[1], netip.IPv6LinkLocalAllNodes(), trick("to all nodes")))

	// Only IPv6 lets a neighbour of the node pose as it. The router is no pod, so no guard stops it.
	var outside net.PacketConn
	labtest.Check(t, w.Router.Do(func() (err error) { outside, err = net.ListenPacket("ip6:255", ""); return err }))
	defer outside.Close()
	posing := datagram(labtest.Ready(t, node).Subnets[1].Addr().Next(), w.server.Addrs[1], trick("from outside, as the node"))
	_, err := outside.WriteTo(posing[2:], &net.IPAddr{IP: w.server.Addrs[1].AsSlice()})
	labtest.Check(t, err)

	vxlan := slices.Concat([]byte{8, 0, 0, 0, 0, 0, 1, 0}, macOf(t, node.Host, "flannel.1"), own)
	s := labtest.Ready(t, node).Subnets[0]
	for _, at := range []netip.Addr{node.Addrs[0], s.Addr(), subnet.Gateway(s)} {
		inner := datagram(w.admitted[1].Addrs[0], w.server.Addrs[0], trick(fmt.Sprint("through the tunnel at ", at)))
		_, err := sender.WriteToUDPAddrPort(slices.Concat(vxlan, inner), netip.AddrPortFrom(at, 8472))
		labtest.Check(t, err)
	}
	return tricks
}

// lure has that stranger try to draw its admitted neighbour's traffic.
func (w *trio) lure(t *testing.T) {
	forger, victim := w.strangers[0], w.admitted[0]
	own, victims, servers := macOf(t, forger.Host, "eth0"), macOf(t, victim.Host, "eth0"), macOf(t, w.server.Host, "eth0")
	const reply, advertisement, override, targetMAC = 2, 136, 0x20, 2
	send(t, forger, servers, own, be16(unix.ETH_P_ARP), be16(1), be16(unix.ETH_P_IP), []byte{6, 4}, be16(reply),
		own, victim.Addrs[0].AsSlice(), own, victim.Addrs[0].AsSlice())
	send(t, forger, servers, own, packet(forger.Addrs[1], w.server.Addrs[1], unix.IPPROTO_ICMPV6,
		slices.Concat([]byte{advertisement, 0, 0, 0, override, 0, 0, 0}, victim.Addrs[1].AsSlice(), []byte{targetMAC, 1}, own), 2))
	// The bridge learns from a frame to LLDP's address, and shows it to no rule.
	send(t, forger, []byte{0x01, 0x80, 0xc2, 0, 0, 0x0e}, victims, be16(unix.ETH_P_LLDP), make([]byte, 46))
}

// lured says which of the victim's entries have moved.
func (w *trio) lured(t *testing.T) (moved []string) {
	own, victims := net.HardwareAddr(macOf(t, w.strangers[0].Host, "eth0")), net.HardwareAddr(macOf(t, w.admitted[0].Host, "eth0"))
	for _, addr := range w.admitted[0].Addrs {
		if strings.Contains(labtest.Sh(t, w.server.Host, "ip neighbour show "+addr.String()), own.String()) {
			moved = append(moved, addr.String())
		}
	}
	portOf := func(mac net.HardwareAddr) string {
		return strings.Fields(labtest.Sh(t, w.Nodes[0].Host, "bridge fdb get "+mac.String()+" br cni0"))[2]
	}
	if portOf(victims) == portOf(own) {
		moved = append(moved, victims.String())
	}
	return moved
}

func TestNothingForgedArrives(t *testing.T) {
	kernelEngines(t, func(t *testing.T, engine string) {
		w := newTrio(t, labtest.On(engine, lab.Dual))
		sink, sender := listen(t, w.server.Host, sinkPort), listen(t, w.strangers[0].Host, 0)
		labtest.Check(t, w.Router.Route(w.server.Addrs[1], w.Nodes[0].Host))
		// Each trick works while there is no policy.
		labtest.Eventually(t, func() error {
			tricks := w.forge(t, sender)
			return labtest.Differences(slices.Sorted(slices.Values(tricks)), slices.Sorted(slices.Values(heard(sink))))
		})
		labtest.Eventually(t, func() error {
			_ = volley(reaching(w.admitted[0].Host, w.server, true)) // This makes the entries.
			if w.lure(t); len(w.lured(t)) != 3 {
				return fmt.Errorf("only %q can be drawn", w.lured(t))
			}
			return nil
		})
		labtest.Sh(t, w.server.Host, "ip neighbour flush all")

		w.apply(t, admitB)
		await(t, w.verdicts())
		heard(sink)
		w.forge(t, sender)
		if arrived := heard(sink); len(arrived) > 0 {
			t.Errorf("these have arrived: %q", arrived)
		}
		if w.lure(t); len(w.lured(t)) > 0 {
			t.Errorf("%q have been drawn", w.lured(t))
		}
		labtest.Check(t, volley(w.verdicts()))
	})
}

func TestOnlyARouterPodMayUseOtherAddresses(t *testing.T) {
	parallel(t)
	labtest.Costly(t)
	w := newTrio(t, labtest.On("nftables", lab.IPv4, "--router-pods", "vpn/*-gateway"))
	gateway := w.addPod(t, 0, "vpn/gateway")
	w.apply(t, admitB)
	await(t, w.verdicts())
	open := w.admitted[0]
	sink, behind := listen(t, open.Host, sinkPort), netip.MustParseAddr("172.30.0.9")
	for _, from := range []*lab.Pod{gateway, w.strangers[0]} {
		send(t, from, macOf(t, open.Host, "eth0"), macOf(t, from.Host, "eth0"), datagram(behind, open.Addrs[0], from.Name))
	}
	if got := heard(sink); !slices.Equal(got, []string{gateway.Name}) {
		t.Errorf("datagrams from %q have arrived", got)
	}
}

func TestGuestsOnAnotherBridgeAreNotGuarded(t *testing.T) {
	parallel(t)
	labtest.Costly(t)
	w := newTrio(t, labtest.On("nftables", lab.IPv4))
	one, two := labtest.Guests(t, w.Nodes[0])
	labtest.Script(t, w.Nodes[0].Host, w.Nodes[0], "sysctl -qw net.bridge.bridge-nf-call-iptables=0")
	w.apply(t, admitB)
	await(t, w.verdicts())
	labtest.Check(t, volley([]attempt{asking(one, lab.At(svc.TCP, two.Addrs[0], labtest.EchoPort), true)}))
}
