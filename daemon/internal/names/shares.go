package names

import (
	"net"
	"net/netip"
	"sync"
)

// shares bounds what clients can make the daemon hold: all of them together, and each by itself, so that one pod
// cannot starve the others. It is safe for concurrent use.
type shares struct {
	each, all int

	mu    sync.Mutex
	held  map[netip.Addr]int
	total int
}

func newShares(each, all int) *shares {
	return &shares{each: each, all: all, held: map[netip.Addr]int{}}
}

// take returns what gives one back, or nil if the client may have no more.
func (s *shares) take(client netip.Addr) (release func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.held[client] >= s.each || s.total >= s.all {
		return nil
	}
	s.held[client]++
	s.total++
	return sync.OnceFunc(func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.total--
		s.held[client]--
		if s.held[client] == 0 {
			delete(s.held, client)
		}
	})
}

// A sharedListener hangs up on a client that has used up its share of connections.
type sharedListener struct {
	net.Listener
	shares *shares
}

func (l sharedListener) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		if release := l.shares.take(clientOf(conn.RemoteAddr())); release != nil {
			return &sharedConn{conn, release}, nil
		}
		_ = conn.Close() // Nothing was written.
	}
}

type sharedConn struct {
	net.Conn
	release func()
}

func (c *sharedConn) Close() error {
	c.release()
	return c.Conn.Close()
}

func clientOf(remote net.Addr) netip.Addr {
	client, _ := netip.ParseAddrPort(remote.String()) // UDP's and TCP's always can be.
	return client.Addr().Unmap()
}
