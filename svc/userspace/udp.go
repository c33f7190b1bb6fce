package userspace

import (
	"bytes"
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// udpIdle is conntrack's timeout for a UDP stream.
	udpIdle = 120 * time.Second
	// sessionQueue is how many datagrams may wait for one endpoint.
	sessionQueue = 256
)

// buffers lends room for the largest datagram, so that a socket that waits holds none.
var buffers = sync.Pool{New: func() any { return new([1 << 16]byte) }}

// receive waits for one datagram.
func receive(c *net.UDPConn) (data []byte, from netip.AddrPort, err error) {
	raw, err := c.SyscallConn()
	if err != nil {
		return nil, from, err
	}
	var failure error
	err = raw.Read(func(fd uintptr) bool {
		buffer := buffers.Get().(*[1 << 16]byte)
		defer buffers.Put(buffer)
		n, sender, err := unix.Recvfrom(int(fd), buffer[:], 0)
		switch s := sender.(type) {
		case *unix.SockaddrInet4:
			from = netip.AddrPortFrom(netip.AddrFrom4(s.Addr), uint16(s.Port))
		case *unix.SockaddrInet6:
			from = netip.AddrPortFrom(netip.AddrFrom16(s.Addr), uint16(s.Port))
		}
		data, failure = bytes.Clone(buffer[:max(n, 0)]), err
		return !errors.Is(err, unix.EAGAIN)
	})
	if err != nil {
		return nil, from, err
	}
	return data, from, failure
}

func (e *Engine) listenUDP(gateway netip.Addr, p *pool) (err error) {
	if p.datagrams, err = net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(gateway, 0))); err != nil {
		return err
	}
	p.socket = netip.AddrPortFrom(gateway, p.datagrams.LocalAddr().(*net.UDPAddr).AddrPort().Port())
	e.workers.Go(func() { e.dispatch(p) })
	return nil
}

// sessions holds the queue of each client that has a session. One lock covers both queueing a datagram and ending
// a session, so that no datagram is left in a queue that nobody reads.
type sessions struct {
	mu     sync.Mutex
	queues map[netip.AddrPort]chan []byte
}

// enqueue drops the datagram if the queue is full. The caller must start a session for a new queue.
func (s *sessions) enqueue(client netip.AddrPort, data []byte) (queue chan []byte, isNew bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.queues == nil {
		s.queues = map[netip.AddrPort]chan []byte{}
	}
	queue, known := s.queues[client]
	if !known {
		queue = make(chan []byte, sessionQueue)
		s.queues[client] = queue
	}
	select {
	case queue <- data:
	default:
	}
	return queue, !known
}

// endIfIdle ends a client's session unless a datagram waits.
func (s *sessions) endIfIdle(client netip.AddrPort) (ended bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.queues[client]) > 0 {
		return false
	}
	delete(s.queues, client)
	return true
}

// dispatch hands each datagram to its client's session.
func (e *Engine) dispatch(p *pool) {
	var all sessions
	for {
		data, client, err := receive(p.datagrams)
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			continue
		}
		if queue, isNew := all.enqueue(client, data); isNew {
			e.workers.Go(func() {
				for !all.endIfIdle(client) {
					e.serveDatagrams(p, client, queue)
				}
			})
		}
	}
}

// serveDatagrams serves a client until it falls silent or its endpoint leaves. When an endpoint
// refuses a datagram, the next is sent the same one.
func (e *Engine) serveDatagrams(p *pool, client netip.AddrPort, queue chan []byte) {
	last := <-queue
	for endpoint := range e.candidates(p, client.Addr()) {
		var refused bool
		if last, refused = e.exchange(p, client, endpoint, last, queue); !refused {
			return
		}
	}
}

// exchange relays between a client and one endpoint, starting with a datagram. It returns the last
// that it sent, and whether the endpoint refused.
func (e *Engine) exchange(p *pool, client, endpoint netip.AddrPort, last []byte, queue chan []byte) (_ []byte, refused bool) {
	server, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(endpoint))
	if err != nil {
		return last, true
	}
	defer server.Close()
	ctx, end := context.WithCancelCause(e.closing)
	defer end(nil)
	defer p.track(client, endpoint, func() { end(nil) })()
	seat := e.udpRoom.enter(func() { end(nil) })
	defer e.udpRoom.leave(seat)
	e.workers.Go(func() {
		for {
			data, _, err := receive(server)
			if err != nil && !errors.Is(err, unix.EMSGSIZE) {
				end(err)
				return
			} else if err == nil {
				_ = server.SetReadDeadline(time.Now().Add(udpIdle))
				_, _ = p.datagrams.WriteToUDPAddrPort(data, client) // A datagram may be lost.
			}
		}
	})
	for {
		_ = server.SetReadDeadline(time.Now().Add(udpIdle))
		if _, err := server.Write(last); errors.Is(err, unix.ECONNREFUSED) {
			return last, true
		}
		// Once the exchange has ended, nobody would read the reply to a datagram that it took from the queue.
		if ctx.Err() == nil {
			select {
			case last = <-queue:
				e.udpRoom.touch(seat)
				continue
			case <-ctx.Done():
			}
		}
		cause := context.Cause(ctx)
		return last, errors.Is(cause, unix.ECONNREFUSED) || errors.Is(cause, unix.EHOSTUNREACH)
	}
}
