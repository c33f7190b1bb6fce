// Package wgdevice reads and writes the kernel's WireGuard devices. It stands apart so that the CNI binary does not link it.
package wgdevice

import (
	"fmt"

	"golang.zx2c4.com/wireguard/wgctrl"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"
)

// Read returns a device's settings and peers.
func Read(name string) (d *wgtypes.Device, err error) {
	if err := withClient(func(c *wgctrl.Client) error { d, err = c.Device(name); return err }); err != nil {
		return nil, fmt.Errorf("read %s: %w", name, err)
	}
	return d, nil
}

// Write changes them.
func Write(name string, change wgtypes.Config) error {
	return withClient(func(c *wgctrl.Client) error { return c.ConfigureDevice(name, change) })
}

// withClient makes a client each time, since one that was made before the module was loaded never sees it.
func withClient(use func(*wgctrl.Client) error) error {
	client, err := wgctrl.New()
	if err != nil {
		return err
	}
	defer client.Close()
	return use(client)
}
