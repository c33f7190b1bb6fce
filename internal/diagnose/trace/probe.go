package trace

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"twill/internal/diagnose"
	"twill/internal/diagnose/explain"
	"twill/internal/diagnose/probe"
	"twill/internal/linux/netns"
	"twill/internal/node/engines"
	"twill/internal/node/pods"
	"twill/svc"
)

// A Probe is a real connection.
type Probe struct {
	Outcome probe.Outcome `json:"outcome"`
	// Error says why there was no answer.
	Error string `json:"error,omitempty"`
	// Endpoint is the one that this node gave the connection, if it gave any.
	Endpoint   netip.AddrPort `json:"endpoint,omitzero"`
	RTTSeconds float64        `json:"rttSeconds,omitempty"`
}

func (t *Tracer) probe(ctx context.Context, c connection, patience time.Duration) (*Probe, error) {
	if t.siteOf(c.from) != t.here {
		return nil, fmt.Errorf("--probe connects from %s, which is not on this node; run it there", c.fromName)
	}
	if c.to.Protocol == svc.SCTP {
		return nil, errors.New("--probe speaks TCP and UDP; leave it out to trace SCTP")
	}
	var (
		conn    net.Conn
		failure error
		client  = netip.AddrPortFrom(c.from, 0)
		start   time.Time
	)
	connect := func() (err error) {
		if c.chooseSource {
			client = netip.AddrPortFrom(netip.PrefixFrom(c.from, 0).Masked().Addr(), 0)
		}
		// The port is chosen first, so that conntrack can be asked about a connection that fails.
		if client, err = freePort(client, c.to.Protocol); err != nil {
			return err
		}
		dialer := net.Dialer{Timeout: patience, LocalAddr: net.TCPAddrFromAddrPort(client)}
		if start = time.Now(); c.to.Protocol == svc.UDP {
			dialer.LocalAddr = net.UDPAddrFromAddrPort(client)
		}
		conn, failure = dialer.DialContext(ctx, c.to.Protocol.String(), c.to.Addr.String())
		return nil
	}
	if !t.here.hasPod(c.from) {
		if err := connect(); err != nil {
			return nil, err
		}
	} else if pod, err := pods.Find(t.pods, c.from.String()); err != nil {
		return nil, err
	} else if err := netns.Visit(pod.Netns, connect); err != nil {
		return nil, fmt.Errorf("connect from pod %q: %w; that takes root on the node itself, so from a container trace from %s instead", pod.Title(), err, t.node.Name)
	}
	if conn != nil {
		defer conn.Close()
	}
	if failure == nil && c.to.Protocol == svc.UDP {
		if _, failure = conn.Write([]byte("twill trace\n")); failure == nil {
			_ = conn.SetReadDeadline(time.Now().Add(patience))
			_, failure = conn.Read(make([]byte, 1))
		}
	}
	p := &Probe{Outcome: probe.Answered, RTTSeconds: time.Since(start).Seconds()}
	if errors.Is(failure, unix.ECONNREFUSED) {
		p.Outcome = probe.Refused
	} else if failure != nil {
		p = &Probe{Outcome: probe.Lost, Error: failure.Error()}
	}
	return p, t.findEndpoint(ctx, p, client.Port(), c.to, patience)
}

func freePort(at netip.AddrPort, protocol svc.Protocol) (netip.AddrPort, error) {
	if protocol == svc.UDP {
		conn, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(at))
		if err != nil {
			return at, err
		}
		return netip.AddrPortFrom(at.Addr(), conn.LocalAddr().(*net.UDPAddr).AddrPort().Port()), conn.Close()
	}
	l, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(at))
	if err != nil {
		return at, err
	}
	return netip.AddrPortFrom(at.Addr(), l.Addr().(*net.TCPAddr).AddrPort().Port()), l.Close()
}

// findEndpoint waits for the userspace engine's proxy, which accepts a client before it calls an endpoint.
func (t *Tracer) findEndpoint(ctx context.Context, p *Probe, port uint16, to svc.Frontend, patience time.Duration) error {
	r := t.here.route(to)
	proxied := p.Outcome == probe.Answered && r != nil && engines.Explain(t.node.Engine, r, true).Means == explain.ByProxy
	for deadline := time.Now().Add(patience); ; time.Sleep(patience / 100) {
		flows, err := t.node.Flows(ctx)
		for _, f := range flows {
			if f.Frontend == to && f.Client.Port() == port {
				p.Endpoint = f.Endpoint
			}
		}
		if err != nil || p.Endpoint.IsValid() || !proxied {
			return err
		}
		if time.Now().After(deadline) {
			*p = Probe{Outcome: probe.Lost, Error: "the proxy accepted the connection, and no endpoint did"}
			return nil
		}
	}
}

// blame ends a trace whose probe failed at the likeliest of the hops that could not be read.
func (t *Tracer) blame(ctx context.Context, trace *Trace, patience time.Duration) {
	if trace.Probe.Outcome == probe.Answered || !trace.Complete {
		return
	}
	end := len(trace.There) - 1
	hop := trace.There[end]
	hop.State = Ends
	if trace.Probe.Outcome == probe.Refused {
		hop.Fault = diagnose.Found(diagnose.NotListening, "The connection was refused").Seen("Nothing listens on %s, or a firewall on %s rejects it", hop.To, hop.Node).
			Fix("Run the same trace there")
	} else if far := t.siteOf(hop.To.Addr()); far != nil && !far.here &&
		!probe.Reach(ctx, probe.Address(far.lease.Backend, far.block(hop.To.Addr()).Subnet), patience).Alive() {
		end = slices.IndexFunc(trace.There, func(h Hop) bool { return h.Node == far.name })
		hop = Hop{Node: t.node.Name, Kind: Wire, State: Ends, Summary: "between this node and " + far.name, From: trace.There[end].From, To: trace.There[end].To}
		hop.Fault = diagnose.Found(diagnose.NoAnswer, "Nothing gets to %s and back", far.name).Seen("It answers no probe over the overlay either").
			Fix("Tell a dead node from a blocked port", diagnose.Shell("twill doctor --peer %s", far.name))
	} else if trace.Protocol == svc.TCP {
		hop.Fault = diagnose.Found(diagnose.NoAnswer, "The connection got no answer").Seen("%s", trace.Probe.Error).Seen("All that this node can check is in order").
			Fix("Run the same trace on " + hop.Node + ", or look for a firewall there")
	} else {
		hop.Fault = diagnose.Found(diagnose.NoAnswer, "The datagram got no answer").Seen("All that this node can check is in order").
			Fix("A UDP server may ignore what it does not understand, so try its own client. Otherwise run the same trace on " + hop.Node + ", or look for a firewall there")
	}
	trace.There, trace.Back, trace.Complete = append(trace.There[:end], hop), []Hop{}, false
}
