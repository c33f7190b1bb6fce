package probe

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"syscall"
	"time"

	"golang.org/x/net/netutil"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
	"golang.org/x/time/rate"
)

// These bound what probes can cost a node.
const (
	streamsAtOnce    = 64
	streamLife       = 5 * time.Second
	longestStream    = 1 << 16
	detoursPerSecond = 20
)

// Respond answers probes at an address, which need not exist yet, until the context ends. An answer
// is never larger than its request. publicIP returns the address of the node that has a sender's, or the zero Addr.
func Respond(ctx context.Context, at netip.Addr, publicIP func(netip.Addr) netip.Addr) error {
	config := net.ListenConfig{Control: func(_, _ string, c syscall.RawConn) (err error) {
		return errors.Join(c.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.IPPROTO_IP, unix.IP_FREEBIND, 1) }), err)
	}}
	address := netip.AddrPortFrom(at, Port).String()
	datagrams, err := config.ListenPacket(ctx, "udp", address)
	if err != nil {
		return fmt.Errorf("answer other nodes' probes: %w; stop what listens there", err)
	}
	defer datagrams.Close()
	streams, err := config.Listen(ctx, "tcp", address)
	if err != nil {
		return fmt.Errorf("answer other nodes' probes: %w; stop what listens there", err)
	}
	streams = netutil.LimitListener(streams, streamsAtOnce)

	g, running := errgroup.WithContext(ctx)
	g.Go(func() error { return answerDatagrams(datagrams.(*net.UDPConn), publicIP) })
	g.Go(func() error {
		for {
			conn, err := streams.Accept()
			if err != nil {
				return err
			}
			g.Go(func() error { answerStream(running, conn); return nil })
		}
	})
	<-running.Done()
	_, _ = datagrams.Close(), streams.Close() // That ends the two loops.
	if err := g.Wait(); ctx.Err() == nil {
		return err
	}
	return nil
}

// answerTo returns nil for what is no request.
func answerTo(request []byte) (answer []byte, detour bool) {
	if len(request) < messageSize {
		return nil, false
	}
	kind := string(request[:len(plainAsk)])
	if kind != plainAsk && kind != detourAsk {
		return nil, false
	}
	return append([]byte(answerKind), request[len(plainAsk):messageSize]...), kind == detourAsk
}

func answerDatagrams(conn *net.UDPConn, publicIP func(netip.Addr) netip.Addr) error {
	detours := rate.NewLimiter(detoursPerSecond, detoursPerSecond)
	for buffer := make([]byte, messageSize); ; {
		n, from, err := conn.ReadFromUDPAddrPort(buffer)
		if err != nil {
			return err
		}
		// An answer that cannot be sent is lost, like any other.
		switch answer, detour := answerTo(buffer[:n]); {
		case answer == nil:
		case !detour:
			_, _ = conn.WriteToUDPAddrPort(answer, from)
		case detours.Allow():
			if to := netip.AddrPortFrom(publicIP(from.Addr()), from.Port()); to.IsValid() {
				if outside, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(to)); err == nil {
					_, _ = outside.Write(answer)
					_ = outside.Close()
				}
			}
		}
	}
}

func answerStream(ctx context.Context, conn net.Conn) {
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	_ = conn.SetDeadline(time.Now().Add(streamLife))
	if request, err := io.ReadAll(io.LimitReader(conn, longestStream)); err == nil {
		answer, _ := answerTo(request)
		_, _ = conn.Write(answer) // The prober notices a failure.
	}
}
