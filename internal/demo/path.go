package demo

import (
	"context"
	"net"
	"net/netip"

	"twill/internal/lab"
)

// drawPath captures one request on every link, and prints where its first packet was seen.
func (d *demo) drawPath(context.Context) error {
	hosts := []*lab.Host{d.client.Host, d.client.Node.Host}
	for _, pod := range d.servers {
		hosts = append(hosts, pod.Node.Host, pod.Host)
	}
	var captures []*lab.Capture
	for _, h := range hosts {
		c, err := h.Capture()
		if err != nil {
			return err
		}
		captures = append(captures, c)
	}
	conn, err := d.client.Dial(d.service, patience)
	if err != nil {
		return err
	}
	defer conn.Close()

	d.say("\nOne request's first packet, as captured on each link.")
	last := lab.Header{From: conn.LocalAddr().(*net.TCPAddr).AddrPort(), To: d.service.Addr}
	for i, c := range captures {
		packets, err := c.Stop()
		if err != nil {
			return err
		}
		for _, p := range packets {
			last = d.drawHop(hosts[i], p, last)
		}
	}
	return nil
}

// drawHop prints a packet if it opens the request, and returns the request's latest header.
func (d *demo) drawHop(h *lab.Host, p lab.Packet, last lab.Header) lab.Header {
	seen, wrapping := p.Header, ""
	if p.Inner != nil {
		seen, wrapping = *p.Inner, "  in UDP "+p.From.Addr().String()+" > "+p.To.String()
	}
	// A bridge may flood a packet to a node that it is not for.
	stray := p.Inner != nil && !p.Outgoing && p.To.Addr() != h.Addrs[0]
	if !seen.SYN || stray || !d.concerns(seen.To) {
		return last
	}
	if seen.To != last.To {
		d.say("  %-8s %-16s     | %s becomes %s", "", "DNAT, "+d.engine, last.To, seen.To)
	}
	if seen.From != last.From {
		d.say("  %-8s %-16s     | %s becomes %s", "", "new source", last.From, seen.From)
	}
	direction := "in "
	if p.Outgoing {
		direction = "out"
	}
	d.say("  %-8s %-16s %s | %s > %s%s", h.Name, p.Link, direction, seen.From, seen.To, wrapping)
	return seen
}

func (d *demo) concerns(to netip.AddrPort) bool {
	for _, pod := range d.servers {
		if to.Addr() == pod.Addrs[0] {
			return true
		}
	}
	return to == d.service.Addr
}
