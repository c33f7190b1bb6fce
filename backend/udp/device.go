package udp

import (
	"fmt"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/backend/udp/internal/offload"
	"twill/internal/linux/kernel"
	"twill/internal/node/layout"
	"twill/internal/reconcile/repair"
)

// ensureDevice makes the TUN device exist.
func (b *Backend) ensureDevice(witness repair.Witness) (netlink.Link, error) {
	// Until it has been made to last, a new device looks like another process's.
	b.making.Lock()
	defer b.making.Unlock()
	link, err := kernel.EnsureLink(layout.TUN, func(netlink.Link) bool { return true }, createDevice, witness)
	if t, ok := link.(*netlink.Tuntap); ok && t.NonPersist {
		return nil, fmt.Errorf("another process holds %s; stop flanneld on this node", layout.TUN)
	}
	return link, err
}

func createDevice() (netlink.Link, error) {
	fd, err := kernel.OpenTUN(layout.TUN, unix.IFF_MULTI_QUEUE)
	if err != nil {
		return nil, fmt.Errorf("%w, or use the vxlan backend", err)
	}
	defer func() { _ = unix.Close(fd) }()
	link, err := netlink.LinkByName(layout.TUN)
	if err != nil {
		return nil, fmt.Errorf("look up %s: %w", layout.TUN, err)
	}
	// The default of 500 is gone in a millisecond or two of small packets.
	const queueLength = 2048
	if err := netlink.LinkSetTxQLen(link, queueLength); err != nil {
		return nil, fmt.Errorf("set the queue length of %s: %w", layout.TUN, err)
	}
	// Packets wait in the device's own queues, so a queueing discipline would only cost time.
	_ = netlink.QdiscReplace(&netlink.GenericQdisc{QdiscType: "noqueue", QdiscAttrs: netlink.QdiscAttrs{LinkIndex: link.Attrs().Index, Parent: netlink.HANDLE_ROOT}})
	return link, nil
}

// An attachment is the device's open queues.
//
// Packets are written through queues that are detached, and so never read. The kernel would
// otherwise move a flow to the queue that its replies were last written to, past its own packets
// still waiting in the old one. This way a flow stays on the queue that its hash picks.
type attachment struct {
	readers, writers []int
	joins            offload.Kinds
}

func attach(readers, writers int) (_ *attachment, err error) {
	a := new(attachment)
	for i := range writers + readers {
		fd, err := kernel.OpenTUN(layout.TUN, unix.IFF_MULTI_QUEUE)
		switch {
		case err != nil:
		case i >= writers:
			a.readers = append(a.readers, fd)
		default:
			if a.writers = append(a.writers, fd); i == 0 {
				a.joins = setOffloads(fd)
			}
			err = kernel.DetachTUN(fd)
		}
		if err != nil {
			a.close()
			return nil, err
		}
	}
	return a, nil
}

// setOffloads has the device pass TCP packets of up to 64 KiB. UDP's offload is only tried, to learn
// whether the kernel takes joined datagrams: pods seldom send any.
func setOffloads(fd int) offload.Kinds {
	const tcp, udp = unix.TUN_F_CSUM | unix.TUN_F_TSO4 | unix.TUN_F_TSO6, unix.TUN_F_USO4 | unix.TUN_F_USO6
	joins := offload.Kinds{UDP: unix.IoctlSetInt(fd, unix.TUNSETOFFLOAD, tcp|udp) == nil}
	joins.TCP = unix.IoctlSetInt(fd, unix.TUNSETOFFLOAD, tcp) == nil
	return joins
}

func (a *attachment) close() {
	closeAll(a.readers...)
	closeAll(a.writers...)
}

func closeAll(fds ...int) {
	for _, fd := range fds {
		_ = unix.Close(fd) // Only a second close fails.
	}
}
