package bench

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
)

// The loads use blocking sockets, as iperf and netperf do. Go's poller would add a wake-up to every exchange.

const (
	roundLength = 300 * time.Millisecond
	// servedPort is the one that a path's service leads to.
	servedPort = 9
	chunk      = 128 << 10
)

// A path is two hosts on two nodes. Its service leads to the second.
type path struct {
	b        *testing.B
	from, to *lab.Host
	service  netip.AddrPort
}

// A socket gives up on any call after a second.
type socket int

func (s socket) close() { _ = unix.Close(int(s)) }

func (s socket) read(data []byte) bool  { return whole(unix.Read, s, data) > 0 }
func (s socket) write(data []byte) bool { return whole(unix.Write, s, data) > 0 }

// whole makes a call again that one of the runtime's signals has interrupted.
func whole(call func(int, []byte) (int, error), s socket, data []byte) int {
	for {
		if n, err := call(int(s), data); !errors.Is(err, unix.EINTR) {
			return max(n, 0)
		}
	}
}

func sockaddr(at netip.AddrPort) unix.Sockaddr {
	return &unix.SockaddrInet4{Addr: at.Addr().As4(), Port: int(at.Port())}
}

// newSocket is called in a host's namespace.
func newSocket(kind int) (socket, error) {
	fd, err := unix.Socket(unix.AF_INET, kind|unix.SOCK_CLOEXEC, 0)
	if kind == unix.SOCK_STREAM {
		// That is most distributions' default, and fills any queue that it meets.
		err = errors.Join(err, unix.SetsockoptString(fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION, "cubic"))
	}
	patience := &unix.Timeval{Sec: 1}
	// Closing resets a connection, so that no round leaves anything to the next.
	return socket(fd), errors.Join(err, unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, unix.SO_RCVTIMEO, patience), unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, unix.SO_SNDTIMEO, patience),
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1), unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}))
}

func dial(kind int, to netip.AddrPort) (socket, error) {
	s, err := newSocket(kind)
	for deadline := time.Now().Add(labtest.Patience()); err == nil; {
		err = unix.Connect(int(s), sockaddr(to))
		if waiting := errors.Is(err, unix.EINTR) || errors.Is(err, unix.EALREADY) || errors.Is(err, unix.EINPROGRESS); waiting && time.Now().Before(deadline) {
			err = nil
		} else if err == nil || errors.Is(err, unix.EISCONN) {
			return s, nil
		}
	}
	s.close()
	return s, fmt.Errorf("connect to %s: %w", to, err)
}

func (s socket) accept() (socket, error) {
	for {
		if fd, _, err := unix.Accept4(int(s), unix.SOCK_CLOEXEC); !errors.Is(err, unix.EINTR) {
			return socket(fd), err
		}
	}
}

func (p path) target() netip.AddrPort { return netip.AddrPortFrom(p.to.Addrs[0], servedPort) }

func (p path) listen(kind int) (s socket) {
	labtest.Check(p.b, p.to.Do(func() (err error) {
		if s, err = newSocket(kind); err == nil {
			err = unix.Bind(int(s), sockaddr(p.target()))
		}
		if err == nil && kind == unix.SOCK_STREAM {
			err = unix.Listen(int(s), 128)
		}
		return err
	}))
	return s
}

// connect returns the two ends of a connection.
func (p path) connect(kind int) (client, server socket) {
	server = p.listen(kind)
	labtest.Check(p.b, p.from.Do(func() (err error) { client, err = dial(kind, p.target()); return err }))
	if listener := server; kind == unix.SOCK_STREAM {
		defer listener.close()
		labtest.Eventually(p.b, func() (err error) { server, err = listener.accept(); return err })
	}
	return client, server
}

// flood sends as fast as it can. The returned function ends that, and tells how many reads and bytes a second arrived.
func (p path) flood(kind, connections, size int) (stop func() (reads, bytes float64)) {
	var (
		wg           sync.WaitGroup
		sockets      []socket
		stopped      atomic.Bool
		reads, bytes atomic.Int64
	)
	for range connections {
		client, server := p.connect(kind)
		sockets = append(sockets, client, server)
	}
	start := time.Now()
	for pair := range slices.Chunk(sockets, 2) {
		wg.Go(func() {
			for data := make([]byte, size); !stopped.Load(); {
				pair[0].write(data)
			}
		})
		wg.Go(func() {
			for data := make([]byte, size); !stopped.Load(); {
				n := whole(unix.Read, pair[1], data)
				reads.Add(int64(min(n, 1)))
				bytes.Add(int64(n))
			}
		})
	}
	return func() (float64, float64) {
		count, total, elapsed := reads.Load(), bytes.Load(), time.Since(start).Seconds()
		stopped.Store(true)
		for _, s := range sockets {
			_ = unix.Shutdown(int(s), unix.SHUT_RDWR) // That wakes a reader, even where it fails.
		}
		wg.Wait()
		for _, s := range sockets {
			s.close()
		}
		// What is still queued on the way must not count against the next load.
		time.Sleep(roundLength / 10)
		return float64(count) / elapsed, float64(total) / elapsed
	}
}

// streams returns Gbit/s, and the seconds that the machine's cores were busy for each gigabyte.
func (p path) streams(count int) (gigabits, cpu float64) {
	stop := p.flood(unix.SOCK_STREAM, count, chunk)
	start, idle := time.Now(), idleSoFar(p.b)
	time.Sleep(roundLength)
	busy := float64(runtime.NumCPU()) - (idleSoFar(p.b)-idle).Seconds()/time.Since(start).Seconds()
	_, bytes := stop()
	return bytes * 8 / 1e9, busy / (bytes / 1e9)
}

func idleSoFar(b *testing.B) time.Duration {
	stat, err := os.Open("/proc/stat")
	labtest.Check(b, err)
	defer stat.Close()
	var other, idle, waiting time.Duration
	_, err = fmt.Fscanf(stat, "cpu %d %d %d %d %d", &other, &other, &other, &idle, &waiting)
	labtest.Check(b, err)
	return (idle + waiting) * 10 * time.Millisecond
}

// datagrams returns how many thousands of 64 bytes arrive in a second.
func (p path) datagrams() float64 {
	stop := p.flood(unix.SOCK_DGRAM, 1, 64)
	time.Sleep(roundLength)
	reads, _ := stop()
	return reads / 1e3
}

// roundTrip returns the median microseconds from a request of one byte to its answer.
func (p path) roundTrip(length time.Duration) float64 {
	client, server := p.connect(unix.SOCK_STREAM)
	var wg sync.WaitGroup
	defer wg.Wait()
	defer client.close()
	wg.Go(func() {
		defer server.close()
		for data := make([]byte, 1); server.read(data); {
			server.write(data)
		}
	})
	var times []time.Duration
	for data, end := make([]byte, 1), time.Now().Add(length); time.Now().Before(end); {
		start := time.Now()
		answered := client.write(data) && client.read(data)
		if times = append(times, time.Since(start)); !answered {
			break
		}
	}
	return float64(median(times)) / 1e3
}

// loadedRoundTrip is roundTrip beside a bulk stream between the same hosts.
func (p path) loadedRoundTrip() float64 {
	defer p.flood(unix.SOCK_STREAM, 1, chunk)()
	time.Sleep(roundLength / 3)
	return p.roundTrip(roundLength)
}

// connections returns how many thousands a second one client makes to the service, and is greeted on.
func (p path) connections() float64 {
	listener := p.listen(unix.SOCK_STREAM)
	var wg sync.WaitGroup
	wg.Go(func() {
		data := make([]byte, 1)
		for s, err := listener.accept(); err == nil; s, err = listener.accept() {
			_ = s.write(data) && s.read(data)
			s.close()
		}
	})
	count, start := 0, time.Now()
	labtest.Check(p.b, p.from.Do(func() error {
		for data := make([]byte, 1); time.Since(start) < roundLength/2; count++ {
			s, err := dial(unix.SOCK_STREAM, p.service)
			if err != nil {
				return err
			}
			greeted := s.read(data)
			if s.close(); !greeted {
				return errors.New("a connection was not greeted")
			}
		}
		return nil
	}))
	rate := float64(count) / time.Since(start).Seconds() / 1e3
	labtest.Check(p.b, unix.Shutdown(int(listener), unix.SHUT_RDWR))
	wg.Wait()
	listener.close()
	return rate
}
