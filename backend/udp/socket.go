package udp

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"twill/backend"
	"twill/subnet"
)

// socketBuffer holds a few milliseconds of a fast link, which rides out a wait for the scheduler.
const socketBuffer = 4 << 20

// A socket is one of those that share the tunnel's port. The kernel gives each peer's datagrams
// to one of them, so they stay in order.
type socket struct {
	file *os.File
	raw  syscall.RawConn
	// segments says that the kernel cuts one large send into datagrams.
	segments bool
}

// socketSets holds, for each queue, a socket of each family.
type socketSets []map[subnet.Family]*socket

func listen(underlay backend.Underlay, port uint16, count int) (socketSets, error) {
	sets := make(socketSets, count)
	for i := range sets {
		sets[i] = map[subnet.Family]*socket{}
		for family, uplink := range underlay {
			local := netip.AddrPortFrom(uplink.Addr, port)
			s, err := openSocket(local)
			if errors.Is(err, unix.EADDRINUSE) {
				err = fmt.Errorf("%w; stop what listens there, such as flanneld, or change Backend.Port", err)
			}
			if err != nil {
				sets.close()
				return nil, fmt.Errorf("listen on UDP %s: %w", local, err)
			}
			sets[i][family] = s
		}
	}
	return sets, nil
}

func openSocket(local netip.AddrPort) (*socket, error) {
	domain, address := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{Port: int(local.Port()), Addr: local.Addr().As16()})
	if local.Addr().Is4() {
		domain, address = unix.AF_INET, &unix.SockaddrInet4{Port: int(local.Port()), Addr: local.Addr().As4()}
	}
	fd, err := unix.Socket(domain, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEPORT, 1), unix.Bind(fd, address)); err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	// Each of these only adds speed. The forced sizes pass the system's limit, where we may.
	for _, option := range []int{unix.SO_RCVBUF, unix.SO_SNDBUF, unix.SO_RCVBUFFORCE, unix.SO_SNDBUFFORCE} {
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, option, socketBuffer)
	}
	_ = unix.SetsockoptInt(fd, unix.SOL_UDP, unix.UDP_GRO, 1)
	s := &socket{segments: unix.SetsockoptInt(fd, unix.SOL_UDP, unix.UDP_SEGMENT, 0) == nil, file: os.NewFile(uintptr(fd), "udp")}
	s.raw, err = s.file.SyscallConn()
	return s, err
}

func (sets socketSets) all() []*socket {
	var all []*socket
	for _, set := range sets {
		for _, s := range set {
			all = append(all, s)
		}
	}
	return all
}

func (sets socketSets) offloads() bool { return sets.all()[0].segments }

func (sets socketSets) close() {
	for _, s := range sets.all() {
		_ = s.file.Close() // Only a second close fails.
	}
}

// A message is the kernel's struct mmsghdr.
type message struct {
	header unix.Msghdr
	length uint32
}

// A segmentSize is the control message that gives the size of the datagrams in one large one. It
// is 16 bits wide when sent and 32 when received, and amd64 and arm64 are both little-endian.
type segmentSize struct {
	header unix.Cmsghdr
	size   uint32
	_      uint32
}

// A sockaddr has room for the address of either family.
type sockaddr unix.RawSockaddrInet6

func (s *sockaddr) inet4() *unix.RawSockaddrInet4 { return (*unix.RawSockaddrInet4)(unsafe.Pointer(s)) }

func (s *sockaddr) set(addr netip.Addr, port uint16) {
	*s = sockaddr{Family: unix.AF_INET6, Port: port<<8 | port>>8}
	if addr.Is4() {
		s.Family, s.inet4().Addr = unix.AF_INET, addr.As4()
	} else {
		s.Addr = addr.As16()
	}
}

func (s *sockaddr) addr() netip.Addr {
	if s.Family == unix.AF_INET {
		return netip.AddrFrom4(s.inet4().Addr)
	}
	return netip.AddrFrom16(s.Addr)
}

func (m *message) set(name *sockaddr, data []unix.Iovec, control *segmentSize) {
	m.header = unix.Msghdr{Name: (*byte)(unsafe.Pointer(name)), Namelen: unix.SizeofSockaddrInet6, Iov: &data[0]}
	m.header.SetIovlen(len(data))
	if control != nil {
		m.header.Control = (*byte)(unsafe.Pointer(control))
		m.header.SetControllen(int(unsafe.Sizeof(*control)))
	}
}

// A batchCall is sendmmsg or recvmmsg. The net package has neither, and x/net's allocate.
type batchCall struct {
	messages []message
	done     int
	errno    syscall.Errno
	// attempt is made once, since a closure for each call would be an allocation.
	attempt func(fd uintptr) bool
}

func newBatchCall(number uintptr) *batchCall {
	c := new(batchCall)
	c.attempt = func(fd uintptr) bool {
		n, _, errno := unix.Syscall6(number, fd, uintptr(unsafe.Pointer(&c.messages[0])), uintptr(len(c.messages)), 0, 0, 0)
		c.done, c.errno = max(int(n), 0), errno
		return errno != unix.EAGAIN
	}
	return c
}
