package wireguard

import (
	"errors"
	"fmt"
	"strings"

	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/conn"
	wg "golang.zx2c4.com/wireguard/device"
	"golang.zx2c4.com/wireguard/tun"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"twill/internal/linux/kernel"
)

// startUserspace runs wireguard-go on a TUN device. It ends by itself if the device goes.
func startUserspace(name string, mtu int, s settings) (*wg.Device, error) {
	fd, err := kernel.OpenTUN(name, 0)
	if err != nil {
		return nil, err
	}
	queue, _, err := tun.CreateUnmonitoredTUNFromFD(fd)
	if err != nil {
		return nil, fmt.Errorf("set up %s: %w", name, err)
	}
	// What it would log is a peer that does not answer, which the probes report.
	running := wg.NewDevice(sized{queue, mtu}, conn.NewDefaultBind(), wg.NewLogger(wg.LogLevelSilent, ""))
	all, _ := settings{}.changeTo(s)
	if err = running.IpcSet(commands(all)); err == nil {
		err = running.Up()
	}
	if err != nil {
		running.Close()
		return nil, setUpError(name, s.port, err)
	}
	return running, nil
}

// sized has the MTU that the device may not have been given yet.
type sized struct {
	tun.Device
	mtu int
}

func (s sized) MTU() (int, error) { return s.mtu, nil }

// greet makes new sessions. Those of the last process are lost, and a peer takes 15 seconds to suspect that.
func greet(running *wg.Device, all peers) {
	for key := range all {
		if p := running.LookupPeer(wg.NoisePublicKey(key)); p != nil {
			p.SendKeepalive()
		}
	}
}

// commands writes a change in WireGuard's protocol for userspace devices.
func commands(c wgtypes.Config) string {
	var text strings.Builder
	if c.PrivateKey != nil {
		fmt.Fprintf(&text, "private_key=%x\n", c.PrivateKey[:])
	}
	if c.ListenPort != nil {
		fmt.Fprintf(&text, "listen_port=%d\n", *c.ListenPort)
	}
	for _, p := range c.Peers {
		if fmt.Fprintf(&text, "public_key=%x\n", p.PublicKey[:]); p.Remove {
			text.WriteString("remove=true\n")
			continue
		}
		fmt.Fprintf(&text, "preshared_key=%x\nendpoint=%s\npersistent_keepalive_interval=%.0f\nreplace_allowed_ips=true\n",
			p.PresharedKey[:], p.Endpoint, p.PersistentKeepaliveInterval.Seconds())
		for _, allowed := range p.AllowedIPs {
			fmt.Fprintf(&text, "allowed_ip=%s\n", &allowed)
		}
	}
	return text.String()
}

func setUpError(name string, port uint16, err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, unix.EADDRINUSE):
		return fmt.Errorf("set up %s: %w; something else listens on UDP port %d: stop it or change Backend.ListenPort", name, err, port)
	}
	return fmt.Errorf("set up %s: %w", name, err)
}
