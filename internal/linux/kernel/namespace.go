package kernel

import (
	"fmt"
	"os"

	"github.com/vishvananda/netlink"
)

// LoopbackIndex is the index of the loopback device in every namespace.
const LoopbackIndex = 1

// IsOwnNamespace reports whether a path is the calling thread's network namespace.
func IsOwnNamespace(path string) (bool, error) {
	own, err := os.Stat("/proc/thread-self/ns/net")
	if err != nil {
		return false, err
	}
	other, err := os.Stat(path)
	return err == nil && os.SameFile(own, other), err
}

// RaiseLoopback sets the loopback device up.
func RaiseLoopback() error {
	if err := netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: LoopbackIndex}}); err != nil {
		return fmt.Errorf("set lo up: %w", err)
	}
	return nil
}
