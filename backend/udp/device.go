package udp

import (
	"errors"
	"fmt"
	"os"

	"github.com/songgao/water"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/tun"

	"twill/internal/kernel"
	"twill/internal/layout"
)

// A queue is one descriptor of the TUN device. Packets start at offset in their buffers.
type queue interface {
	Read(buffers [][]byte, sizes []int, offset int) (int, error)
	Write(buffers [][]byte, offset int) (int, error)
	File() *os.File
	Close() error
}

// ensureDevice makes the TUN device exist, persistent and with several queues.
func ensureDevice() (netlink.Link, error) {
	link, err := kernel.FindLink(layout.TUN)
	if err != nil {
		return nil, err
	}
	switch t, ok := link.(*netlink.Tuntap); {
	case link == nil:
	case ok && t.NonPersist:
		return nil, fmt.Errorf("another process holds %s; stop flanneld on this node", layout.TUN)
	default:
		return link, nil
	}
	q, err := openPlain()
	if err != nil {
		return nil, err
	}
	defer q.Close()
	if link, err = netlink.LinkByName(layout.TUN); err != nil {
		return nil, fmt.Errorf("look up %s: %w", layout.TUN, err)
	}
	// The default of 500 is gone in a few milliseconds of small packets.
	const queueLength = 4096
	if err := netlink.LinkSetTxQLen(link, queueLength); err != nil {
		return nil, fmt.Errorf("set the queue length of %s: %w", layout.TUN, err)
	}
	return link, nil
}

// An attachment is the device's open queues.
//
// Packets are written through queues that are detached, and so never read. The kernel would
// otherwise move a flow to the queue that its replies were last written to, past its own packets
// still waiting in the old one. This way a flow stays on the queue that its hash picks.
type attachment struct {
	readers, writers []queue
	// refusal is why the queues have no offloads, or nil.
	refusal error
}

func attach(readers, writers int) (*attachment, error) {
	if _, err := ensureDevice(); err != nil {
		return nil, err
	}
	a, refusal := attachWith(openOffloaded, readers, writers)
	if refusal == nil {
		return a, nil
	}
	a, err := attachWith(openPlain, readers, writers)
	if err != nil {
		return nil, err
	}
	a.refusal = refusal
	return a, nil
}

func attachWith(open func() (queue, error), readers, writers int) (*attachment, error) {
	a := new(attachment)
	for i := range readers + writers {
		q, err := open()
		switch {
		case err != nil:
		case i < readers:
			a.readers = append(a.readers, q)
		default:
			a.writers = append(a.writers, q)
			err = control(q.File(), func(fd int) error { return request(fd, unix.TUNSETQUEUE, unix.IFF_DETACH_QUEUE) })
		}
		if err != nil {
			a.close()
			return nil, err
		}
	}
	return a, nil
}

func (a *attachment) close() {
	for _, queues := range [][]queue{a.readers, a.writers} {
		for _, q := range queues {
			_ = q.Close() // Only a second close fails.
		}
	}
}

// openOffloaded opens a queue that passes packets of up to 64 KiB with a virtio header.
func openOffloaded() (queue, error) {
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open /dev/net/tun: %w", err)
	}
	err = request(fd, unix.TUNSETIFF, unix.IFF_TUN|unix.IFF_NO_PI|unix.IFF_MULTI_QUEUE|unix.IFF_VNET_HDR)
	if err == nil {
		// Asked here first, since the library loses the descriptor if it is refused.
		err = unix.IoctlSetInt(fd, unix.TUNSETOFFLOAD, unix.TUN_F_CSUM|unix.TUN_F_TSO4|unix.TUN_F_TSO6)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("turn on TUN offloads: %w", err), unix.Close(fd))
	}
	q, _, err := tun.CreateUnmonitoredTUNFromFD(fd)
	return q, err
}

// A plainQueue passes one packet for each system call.
type plainQueue struct{ file *os.File }

func openPlain() (queue, error) {
	device, err := water.New(water.Config{
		DeviceType:             water.TUN,
		PlatformSpecificParams: water.PlatformSpecificParams{Name: layout.TUN, Persist: true, MultiQueue: true},
	})
	if err != nil {
		return nil, fmt.Errorf("open TUN device %s: %w; load the tun module and give the daemon /dev/net/tun, or use the vxlan backend", layout.TUN, err)
	}
	q := plainQueue{device.ReadWriteCloser.(*os.File)}
	return q, control(q.file, func(fd int) error {
		unix.CloseOnExec(fd)
		// Offloads outlive the descriptor that set them. A kernel that refuses this never had them.
		_ = unix.IoctlSetInt(fd, unix.TUNSETOFFLOAD, 0)
		return nil
	})
}

func (q plainQueue) Read(buffers [][]byte, sizes []int, offset int) (n int, err error) {
	if sizes[0], err = q.file.Read(buffers[0][offset:]); err != nil {
		return 0, err
	}
	return 1, nil
}

func (q plainQueue) Write(buffers [][]byte, offset int) (written int, err error) {
	for _, b := range buffers {
		n, failure := q.file.Write(b[offset:])
		if written += n; failure != nil {
			err = failure
		}
	}
	return written, err
}

func (q plainQueue) File() *os.File { return q.file }
func (q plainQueue) Close() error   { return q.file.Close() }

func request(fd int, name uint, flags uint16) error {
	r, err := unix.NewIfreq(layout.TUN)
	if err != nil {
		return err
	}
	r.SetUint16(flags)
	return unix.IoctlIfreq(fd, name, r)
}

func control(file *os.File, call func(fd int) error) error {
	raw, err := file.SyscallConn()
	if err != nil {
		return err
	}
	var failure error
	err = raw.Control(func(fd uintptr) { failure = call(int(fd)) })
	return errors.Join(err, failure)
}
