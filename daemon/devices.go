package daemon

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/vishvananda/netlink"

	"twill/internal/linux/bridge"
	"twill/internal/linux/kernel"
	"twill/internal/node/layout"
	"twill/internal/node/pods"
	"twill/internal/reconcile/repair"
	"twill/subnet"
)

// Offload is a value of --tunnel-checksum-offload.
type Offload string

// The values.
const (
	// OffloadAuto keeps what the device has, also when it has to be made anew.
	OffloadAuto Offload = "auto"
	OffloadOn   Offload = "on"
	OffloadOff  Offload = "off"
)

// MarshalText returns the name.
func (o Offload) MarshalText() ([]byte, error) { return []byte(o), nil }

// UnmarshalText reads a name.
func (o *Offload) UnmarshalText(text []byte) error {
	if name := Offload(text); name == OffloadAuto || name == OffloadOn || name == OffloadOff {
		*o = name
		return nil
	}
	return errors.New("use one of auto, on, off")
}

// keepOffload runs before the backend's Sync, to adopt what a device has, and after it, to give a new
// device the same.
func (s *session) keepOffload(afterSync bool) error {
	if s.network.Backend.Type != subnet.VXLAN {
		return nil
	}
	for _, name := range layout.Tunnels(s.network) {
		link, _ := kernel.FindLink(name) // The backend reports a device that it cannot have.
		on, err := kernel.ChecksumOffload(name)
		if link == nil || err != nil {
			continue
		}
		mode, known := s.config.ChecksumOffload, s.tunnelIndexes[name] == link.Attrs().Index
		s.tunnelIndexes[name] = link.Attrs().Index
		adopted := s.state.get().NoOffload
		if mode == OffloadAuto && (known || !afterSync) {
			if on == adopted[name] {
				s.state.update(s.health, func(saved *savedState) { saved.setOffload(name, on) })
			}
		} else if want := mode == OffloadOn || mode == OffloadAuto && !adopted[name]; on != want {
			if err := kernel.SetChecksumOffload(name, want); err != nil {
				return err
			}
			repair.Witness(s.witness).Saw(known, repair.Device, name)
		}
	}
	return nil
}

// keepBridge gives a bridge that has been made anew the MAC that its pods remember.
func (s *session) keepBridge() error {
	link, err := bridge.Ensure(s.lease.Subnets(), s.transport.MTU(), s.witness)
	if err != nil {
		return err
	}
	if s.bridgeMAC == nil {
		s.bridgeMAC = link.Attrs().HardwareAddr
	}
	if bytes.Equal(link.Attrs().HardwareAddr, s.bridgeMAC) {
		return nil
	}
	s.witness(repair.Device, layout.Bridge)
	if err := netlink.LinkSetHardwareAddr(link, s.bridgeMAC); err != nil {
		return fmt.Errorf("set the MAC of %s: %w", layout.Bridge, err)
	}
	return nil
}

// keepPorts looks at the pods' links after each event of one. The pause between two looks lets a burst of
// new pods cost a few.
func (s *session) keepPorts(ctx context.Context) {
	const rest = 250 * time.Millisecond
	keepFastPath, endFastPath := s.openFastPath()
	defer endFastPath()
	for {
		select {
		case <-ctx.Done():
			return
		case <-s.portsChanged:
		}
		// An ADD is over by then, and has not had to wait for the kernel's lock.
		time.Sleep(settleTime)
		s.portsChanged.Lower()
		if s.repairs.Holds(repair.Port) {
			s.portsChanged.Raise()
		} else {
			veths, err := pods.Veths(s.config.Paths)
			s.health.set(partPorts, errors.Join(err, bridge.KeepPorts(veths, s.repairs.Repaired), keepFastPath()))
		}
		select {
		case <-ctx.Done():
		case <-time.After(rest):
		}
	}
}
