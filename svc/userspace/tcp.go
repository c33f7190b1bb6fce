package userspace

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"twill/svc"
)

// dialTimeout is how long a silent endpoint may keep a client from the next one. It allows for
// two lost SYNs.
const dialTimeout = 4 * time.Second

func (e *Engine) listenTCP(gateway netip.Addr) (netip.AddrPort, error) {
	l := e.streams[gateway]
	if l == nil {
		var config net.ListenConfig
		config.SetMultipathTCP(false)
		listener, err := config.Listen(e.closing, "tcp", netip.AddrPortFrom(gateway, 0).String())
		if err != nil {
			return netip.AddrPort{}, err
		}
		l = listener.(*net.TCPListener)
		e.streams[gateway] = l
		e.workers.Go(func() { e.accept(l, gateway.Is4()) })
	}
	return netip.AddrPortFrom(gateway, l.Addr().(*net.TCPAddr).AddrPort().Port()), nil
}

// accept leaves clients waiting in the kernel's queue while the proxy is full.
func (e *Engine) accept(l *net.TCPListener, is4 bool) {
	for {
		switch client, err := l.AcceptTCP(); {
		case errors.Is(err, net.ErrClosed):
			return
		case err != nil:
			time.Sleep(10 * time.Millisecond) // The machine is short of something; connections will end.
		default:
			e.tcpRoom <- struct{}{}
			e.workers.Go(func() {
				defer func() { <-e.tcpRoom }()
				e.relay(client, is4)
			})
		}
	}
}

// relay joins a client to the first endpoint that accepts, and resets it if none does.
func (e *Engine) relay(client *net.TCPConn, is4 bool) {
	defer reset(client)
	p := e.pool(svc.Frontend{Addr: originalDestination(client, is4), Protocol: svc.TCP})
	if p == nil {
		return
	}
	from := client.RemoteAddr().(*net.TCPAddr).AddrPort()
	from = netip.AddrPortFrom(from.Addr().Unmap(), from.Port())
	for endpoint := range e.candidates(p, from.Addr()) {
		server, err := (&net.Dialer{Timeout: dialTimeout}).DialTCP(e.closing, "tcp", netip.AddrPort{}, endpoint)
		if err != nil {
			continue
		}
		abort := func() { reset(client); reset(server) }
		defer p.track(from, endpoint, abort)()
		defer context.AfterFunc(e.closing, abort)()
		var both sync.WaitGroup
		both.Go(func() { pipe(client, server, abort) })
		pipe(server, client, abort)
		both.Wait()
		_, _ = client.Close(), server.Close() // Gently, so that what is queued is still sent.
		return
	}
}

func pipe(to, from *net.TCPConn, abort func()) {
	if _, err := io.Copy(to, from); err != nil {
		abort()
	}
	_ = to.CloseWrite() // The other direction notices a connection that has ended.
}

func reset(c *net.TCPConn) { _, _ = c.SetLinger(0), c.Close() }

// originalDestination asks conntrack where a connection was going. The library has no call for
// this option, so each family borrows one whose result is as large.
func originalDestination(c *net.TCPConn, is4 bool) (to netip.AddrPort) {
	raw, err := c.SyscallConn()
	if err != nil {
		return to
	}
	_ = raw.Control(func(fd uintptr) {
		if is4 {
			if m, err := unix.GetsockoptIPv6Mreq(int(fd), unix.SOL_IP, unix.SO_ORIGINAL_DST); err == nil {
				to = netip.AddrPortFrom(netip.AddrFrom4([4]byte(m.Multiaddr[4:])), binary.BigEndian.Uint16(m.Multiaddr[2:]))
			}
		} else if m, err := unix.GetsockoptIPv6MTUInfo(int(fd), unix.SOL_IPV6, unix.SO_ORIGINAL_DST); err == nil {
			to = netip.AddrPortFrom(netip.AddrFrom16(m.Addr.Addr), binary.BigEndian.Uint16(binary.NativeEndian.AppendUint16(nil, m.Addr.Port)))
		}
	})
	return to
}
