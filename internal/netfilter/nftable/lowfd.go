package nftable

import (
	"errors"
	"reflect"
	"sync"
	"syscall"
	"unsafe"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// The nftables library asks select(2) whether an answer waits, and panics on a descriptor from 1024 on, which
// a busy daemon has. So for the time of such a question, the socket is given a second, low number.

const selectLimit = 1024

// A loan is two descriptors: the number to lend, and what fills it in between.
type loan struct {
	sync.Mutex
	pipe [2]int
	err  error
}

// spare is made at the process's start, while low numbers are free.
var spare = func() *loan {
	l := new(loan)
	l.err = unix.Pipe2(l.pipe[:], unix.O_CLOEXEC)
	return l
}()

type anySocket = netlink.Socket //nolint:staticcheck // It is the type of the field.

// socket is what the library uses of its own.
type socket interface {
	anySocket
	syscall.Conn
	ReadBuffer() (int, error)
	WriteBuffer() (int, error)
	SetReadBuffer(int) error
	SetWriteBuffer(int) error
}

type lowSocket struct{ socket }

type lowRawConn struct{ syscall.RawConn }

// wrapSocket is an option for every socket of the library's, and makes up for what that lacks.
func wrapSocket(conn *netlink.Conn) error {
	return replaceSocket(conn, func(own socket) socket { return &dumpSocket{socket: declaringSocket{lowSocket{own}}} })
}

// replaceSocket goes by a private field, which a test holds to the pinned release. A netlink.Conn has no other way to
// be given a socket.
func replaceSocket(conn *netlink.Conn, wrap func(socket) socket) error {
	field := reflect.ValueOf(conn).Elem().FieldByName("sock")
	if !field.IsValid() || field.Type() != reflect.TypeFor[anySocket]() {
		return errors.New("the netlink library has changed")
	}
	place := (*anySocket)(unsafe.Pointer(field.UnsafeAddr()))
	own, ok := (*place).(socket)
	if !ok {
		return errors.New("the netlink library has changed")
	}
	*place = wrap(own)
	return nil
}

func (s lowSocket) SyscallConn() (syscall.RawConn, error) {
	raw, err := s.socket.SyscallConn()
	return lowRawConn{raw}, err
}

func (c lowRawConn) Control(use func(fd uintptr)) (err error) {
	failure := c.RawConn.Control(func(fd uintptr) {
		if fd < selectLimit {
			use(fd)
			return
		}
		spare.Lock()
		defer spare.Unlock()
		lent, filler := spare.pipe[0], spare.pipe[1]
		if err = spare.err; err != nil {
			return
		}
		if err = unix.Dup3(int(fd), lent, unix.O_CLOEXEC); err == nil {
			use(uintptr(lent))
			err = unix.Dup3(filler, lent, unix.O_CLOEXEC)
		}
	})
	return errors.Join(failure, err)
}
