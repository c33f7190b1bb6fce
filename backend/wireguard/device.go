package wireguard

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	wg "golang.zx2c4.com/wireguard/device"

	"twill/backend"
	"twill/internal/ipmath"
	"twill/internal/linux/kernel"
	"twill/internal/linux/wgdevice"
	"twill/internal/reconcile/repair"
	"twill/subnet"
)

// The kernel announces no change to a device's settings. They are read every lookInterval, or lookRest
// times as long as reading them takes.
const lookInterval, lookRest = time.Second / 2, 200

// errSharedKey leaves it to a Sync to choose between two leases, and to name them.
var errSharedKey = errors.New("two leases have one WireGuard key")

// A device is one tunnel, of either kind.
type device struct {
	name    string
	mtu     int
	options backend.Options
	// index is the link's as of the last sync, or 0 if that found none that is up.
	index int

	// mu guards the rest, which run shares.
	mu   sync.Mutex
	want settings
	// loaded says that want has the peers, and resumes that those may have sessions with an earlier process.
	loaded, resumes bool
	inKernel        bool
	// running is wireguard-go, while that runs.
	running *wg.Device
}

// ensureLocked makes the link exist, in the kernel's kind if it can.
func (d *device) ensureLocked() (netlink.Link, error) {
	link, err := kernel.FindLink(d.name)
	if err != nil {
		return nil, err
	}
	if t, ok := link.(*netlink.Tuntap); link == nil || link.Type() != "wireguard" && (!ok || t.NonPersist) {
		if link, err = d.create(); err != nil {
			return nil, err
		}
	}
	d.inKernel = link.Type() == "wireguard"
	return link, nil
}

func (d *device) create() (netlink.Link, error) {
	if err := kernel.DeleteLink(d.name); err != nil {
		return nil, err
	}
	attrs := netlink.NewLinkAttrs()
	attrs.Name = d.name
	link, refusal := kernel.AddLink(&netlink.Wireguard{LinkAttrs: attrs}, "load the wireguard module")
	if !errors.Is(refusal, unix.EOPNOTSUPP) {
		return link, refusal
	}
	fd, err := kernel.OpenTUN(d.name, 0)
	if err != nil {
		return nil, fmt.Errorf("%w, or for wireguard-go: %w", refusal, err)
	}
	_ = unix.Close(fd) // Nothing was written.
	return netlink.LinkByName(d.name)
}

func (d *device) sync(own []subnet.Block, all peers) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	had := d.want
	d.want.peers, d.loaded, d.index = all, true, 0
	link, err := d.ensureLocked()
	if err != nil {
		return err
	}
	d.index = link.Attrs().Index
	if d.inKernel {
		err = d.syncKernelLocked()
	} else {
		err = d.changeLocked(had, d.want)
	}
	if err == nil {
		err = kernel.Raise(link, d.mtu, d.options.Witness)
	}
	if err != nil {
		// A link that is down takes no route, and the one that it was to replace would stay.
		if link.Attrs().Flags&net.FlagUp == 0 {
			d.index = 0
		}
		return explain(d.name, d.want.port, err)
	}
	var addrs []netip.Prefix
	for _, block := range own {
		addrs = append(addrs, ipmath.Host(block.Subnet.Addr()))
	}
	return kernel.SyncAddresses(link, addrs, d.options.Witness)
}

func (d *device) syncKernelLocked() error {
	change, differs, err := compareKernel(d.name, d.want)
	if err != nil || !differs {
		return err
	}
	d.options.Witness.Saw(true, repair.Neighbour, d.name)
	return wgdevice.Write(d.name, change)
}

func (d *device) update(gone, come peers) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	for key, p := range gone {
		if d.want.peers[key] != p {
			return errSharedKey
		}
	}
	for key := range come {
		if d.want.peers[key] != gone[key] {
			return errSharedKey
		}
	}
	for key := range gone {
		delete(d.want.peers, key)
	}
	maps.Copy(d.want.peers, come)
	return explain(d.name, d.want.port, d.changeLocked(settings{peers: gone}, settings{peers: come}))
}

func (d *device) changeLocked(from, to settings) (err error) {
	switch change, differs := from.changeTo(to); {
	case !differs:
	case d.inKernel:
		err = wgdevice.Write(d.name, change)
	case d.running != nil:
		err = d.running.IpcSet(commands(change))
	}
	d.greetLocked()
	return err
}

func (d *device) greetLocked() {
	if d.running != nil && d.loaded && d.resumes {
		d.resumes = false
		greet(d.running, d.want.peers)
	}
}

func (d *device) run(ctx context.Context) error {
	running, err := d.start()
	if err != nil {
		return err
	}
	d.options.Log.Info("encrypting", "device", d.name, "inKernel", running == nil)
	if running == nil {
		return d.watch(ctx)
	}
	select {
	case <-ctx.Done():
	case <-running.Wait():
		err = fmt.Errorf("the device %s has gone", d.name)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	running.Close()
	d.running, d.resumes = nil, true
	return err
}

// start returns nil for a device of the kernel's kind.
func (d *device) start() (_ *wg.Device, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if _, err = d.ensureLocked(); err == nil && !d.inKernel {
		d.running, err = startUserspace(d.name, d.mtu, d.want)
		d.greetLocked()
	}
	return d.running, err
}

// watch asks for a Sync whenever the kernel's device has other settings than it was given.
func (d *device) watch(ctx context.Context) error {
	for rest := lookInterval; ; {
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(rest):
		}
		d.mu.Lock()
		start, inKernel, loaded := time.Now(), d.inKernel, d.loaded
		_, differs, err := compareKernel(d.name, d.want)
		d.mu.Unlock()
		if !inKernel {
			return fmt.Errorf("%s is no longer the kernel's", d.name)
		}
		if rest = max(lookInterval, lookRest*time.Since(start)); loaded && differs && err == nil && d.options.Drifted != nil {
			d.options.Drifted()
		}
	}
}
