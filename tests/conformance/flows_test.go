package conformance

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/svc"
)

// A flow is one socket that keeps sending.
type flow struct {
	*trial
	conn *lab.Conn
}

func (c *trial) flow(from *lab.Host, to svc.Frontend) flow {
	c.Helper()
	return c.flowFrom(from, freshSource(), to)
}

func (c *trial) flowFrom(from *lab.Host, source netip.AddrPort, to svc.Frontend) flow {
	c.Helper()
	conn, err := from.DialFrom(source, to, labtest.Patience())
	labtest.Check(c, err)
	conn.SetPatience(labtest.Glance())
	c.Cleanup(func() { _ = conn.Close() })
	return flow{c, conn}
}

// movesTo waits until the flow is answered by a host on a port.
func (f flow) movesTo(h *lab.Host, port uint16) {
	f.Helper()
	labtest.Eventually(f, func() error {
		if a, err := f.conn.Ask(0); err != nil || a.Server != h.Name || a.Port != port {
			return fmt.Errorf("the flow to %s got %+v, %v; want %s:%d", f.conn.RemoteAddr(), a, err, h.Name, port) //nolint:errorlint // It may be nil.
		}
		return nil
	})
}

// stops waits until nothing answers the flow.
func (f flow) stops() {
	f.Helper()
	labtest.Eventually(f, func() error {
		if a, err := f.conn.Ask(0); err == nil {
			return fmt.Errorf("the flow to %s is still answered by %s", f.conn.RemoteAddr(), a.Server)
		}
		return nil
	})
}

// stays fails unless the flow's next requests are all answered by a host.
func (f flow) stays(h *lab.Host) {
	f.Helper()
	f.conn.SetPatience(labtest.Patience())
	defer f.conn.SetPatience(labtest.Glance())
	for range 10 {
		if a, err := f.conn.Ask(0); err != nil || a.Server != h.Name {
			f.Fatalf("the flow got %+v, %v; want it to stay with %s", a, err, h.Name)
		}
	}
}

var flowCases = []testCase{
	{"33 a UDP flow moves to a new endpoint", udpOnly, func(c *trial) {
		for _, policy := range []svc.Policy{svc.Cluster, svc.Local} {
			s := c.service(c.b1)
			s.ExternalPolicy, s.LoadBalancerIPs = policy, []netip.Addr{c.outsideAddr(c.B)}
			balancer := c.at(c.apply(s).LoadBalancerIPs[0], 80)
			flows := []flow{c.flow(c.a1, c.clusterIP(s)), c.flow(c.A, c.clusterIP(s)), c.flow(c.R, c.nodePort(s, c.B)), c.flow(c.R, balancer), c.flow(c.a1, balancer)}
			for _, endpoint := range []*lab.Host{c.b1, c.b2} {
				s.Endpoints = c.endpoints(endpoint)
				c.apply(s)
				for _, f := range flows {
					f.movesTo(endpoint, labtest.EchoPort)
				}
			}
		}
	}},
	{"34 a UDP flow through every state of its service", udpOnly, func(c *trial) {
		s := c.service()
		s.ExternalIPs = []netip.Addr{c.outsideAddr(c.A)}
		flows := []flow{c.flow(c.a1, c.clusterIP(s)), c.flow(c.R, c.nodePort(s, c.A)), c.flow(c.a1, c.at(s.ExternalIPs[0], 80))}
		expect := func(h *lab.Host) {
			c.Helper()
			for _, f := range flows {
				if h == nil {
					f.stops()
				} else {
					f.movesTo(h, s.Ports[0].TargetPort)
				}
			}
		}
		expect(nil)
		for _, hosts := range [][]*lab.Host{{}, {c.b1}, {}, {c.c1}} {
			s.Endpoints = c.endpoints(hosts...)
			c.apply(s)
			expect(append(hosts, nil)[0])
		}
		s.Ports[0].TargetPort = otherPort
		c.apply(s)
		expect(c.c1)
		c.delete(s)
		expect(nil)
		c.apply(s)
		expect(c.c1)
	}},
	{"a valid UDP flow is left alone", udpOnly, func(c *trial) {
		s := c.service(c.b1)
		f := c.flow(c.a1, c.clusterIP(c.apply(s)))
		f.stays(c.b1)
		s.Endpoints = c.endpoints(c.b1, c.b2, c.c1)
		s.Endpoints[0].State = svc.Terminating
		other := c.flow(c.a1, c.clusterIP(c.apply(s)))
		other.conn.SetPatience(labtest.Patience())
		first, err := other.conn.Ask(0)
		other.conn.SetPatience(labtest.Glance())
		labtest.Check(c, err)
		// Once the other flow has moved, conntrack has been swept.
		gone := slices.Index([]string{"b1", "b2", "c1"}, first.Server)
		s.Endpoints = slices.Delete(s.Endpoints, gone, gone+1)
		c.apply(s)
		other.movesTo(map[string]*lab.Host{"b2": c.c1, "c1": c.b2}[first.Server], labtest.EchoPort)
		f.stays(c.b1)
	}},
	{"an open connection outlives its endpoint's removal", tcpOnly, func(c *trial) {
		s := c.service(c.b1)
		conn := labtest.Dial(c, c.a1, c.clusterIP(c.apply(s)))
		for _, hosts := range [][]*lab.Host{{c.c1}, {}, {c.b1}} {
			s.Endpoints = c.endpoints(hosts...)
			c.apply(s)
			_, err := conn.Ask(0)
			labtest.Check(c, err)
		}
		c.reaches(c.a1, c.clusterIP(s), c.b1)
	}},
	{"one source port reaches a pod through its service and directly", both, func(c *trial) {
		for _, endpoint := range []*lab.Host{c.a2, c.b1} {
			s := c.apply(c.service(endpoint))
			for _, client := range []*lab.Host{c.a1, c.A} {
				through := c.flowFrom(client, freshSource(), c.clusterIP(s))
				through.stays(endpoint)
				direct := c.flowFrom(client, netip.MustParseAddrPort(through.conn.LocalAddr().String()), c.at(endpoint.Addr(c.family), labtest.EchoPort))
				direct.stays(endpoint)
				// For the node itself, the kernel picks a socket before the reply is translated, and may keep to it.
				if client != c.A {
					through.stays(endpoint)
				}
			}
		}
	}},
	{"one source port reaches a pod directly and then through its service", both, func(c *trial) {
		s := c.apply(c.service(c.b1))
		direct := c.flowFrom(c.a1, freshSource(), c.at(c.b1.Addr(c.family), labtest.EchoPort))
		direct.stays(c.b1)
		c.flowFrom(c.a1, netip.MustParseAddrPort(direct.conn.LocalAddr().String()), c.clusterIP(s)).stays(c.b1)
		direct.stays(c.b1)
	}},
	{"35 a segment outside the window", tcpOnly, func(c *trial) {
		s := c.apply(c.service(c.b1))
		// A pod of its own, so that the capture holds this case's packets alone.
		client := labtest.Pod(c, c.Nodes[0], s.Name)
		conn := labtest.Dial(c, client.Host, c.clusterIP(s))
		capture, err := client.Capture()
		labtest.Check(c, err)
		endpoint := netip.AddrPortFrom(c.b1.Addr(c.family), labtest.EchoPort)
		c.sendStraySegments(c.b1, endpoint, conn.LocalAddr().(*net.TCPAddr).AddrPort())
		_, err = conn.Ask(0)
		labtest.Check(c, err)
		packets, err := capture.Stop()
		labtest.Check(c, err)
		// The client would answer an untranslated segment with a reset.
		if c.seesClients() && slices.ContainsFunc(packets, func(p lab.Packet) bool { return p.From == endpoint }) {
			c.Fatal("a segment reached the client with the endpoint's own address")
		}
	}},
}

// sendStraySegments sends segments of a connection with numbers from all round the sequence space.
func (c *trial) sendStraySegments(h *lab.Host, from, to netip.AddrPort) {
	labtest.Check(c, h.Do(func() error {
		raw, err := net.DialIP(map[bool]string{true: "ip4:tcp", false: "ip6:tcp"}[from.Addr().Is4()], nil, &net.IPAddr{IP: to.Addr().AsSlice()})
		if err != nil {
			return err
		}
		defer raw.Close()
		for quarter := range uint32(4) {
			segment := binary.BigEndian.AppendUint16(binary.BigEndian.AppendUint16(nil, from.Port()), to.Port())
			segment = binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(segment, quarter<<30), quarter<<30)
			const headerWords, ack = 5 << 4, 0x10
			segment = append(segment, headerWords, ack, 0xff, 0xff, 0, 0, 0, 0, 'h', 'i')
			sum := uint32(svc.TCP.Number()) + uint32(len(segment))
			for word := range slices.Chunk(slices.Concat(from.Addr().AsSlice(), to.Addr().AsSlice(), segment), 2) {
				sum += uint32(binary.BigEndian.Uint16(word))
			}
			binary.BigEndian.PutUint16(segment[16:], ^uint16(sum%0xffff))
			if _, err := raw.Write(segment); err != nil {
				return err
			}
		}
		return nil
	}))
}
