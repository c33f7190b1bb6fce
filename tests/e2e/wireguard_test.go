package e2e

import (
	"bytes"
	"crypto/rand"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/internal/node/statefile"
	"twill/subnet"
	"twill/svc"
)

// These run on the machine's own engine, and so on both wireguard-go and the kernel's WireGuard.
func newWireGuardDuo(t *testing.T, stack lab.Stack, options string) *duo {
	t.Parallel()
	return newDuo(t, lab.Options{Stack: stack, Backend: `{"Type":"wireguard"` + options + `}`})
}

// showsOnUnderlay reports whether a text that the client sends is on its node's uplink.
func (d *duo) showsOnUnderlay(t *testing.T, send func(text []byte)) bool {
	t.Helper()
	text := []byte(rand.Text())
	capture, err := d.Nodes[0].Capture()
	labtest.Check(t, err)
	send(text)
	packets, err := capture.Stop()
	labtest.Check(t, err)
	on := func(link string) bool {
		return slices.ContainsFunc(packets, func(p lab.Packet) bool { return strings.HasPrefix(p.Link, link) && bytes.Contains(p.Start, text) })
	}
	if !on("veth") {
		t.Fatal("the capture lacks the pod's own packet")
	}
	return on("eth0")
}

func (d *duo) echo(t *testing.T) func([]byte) {
	return func(text []byte) {
		for _, addr := range slices.Concat(d.server.Addrs, d.service.ClusterIPs) {
			conn := labtest.Dial(t, d.client.Host, lab.At(svc.TCP, addr, map[bool]uint16{true: labtest.EchoPort, false: 80}[slices.Contains(d.server.Addrs, addr)]))
			_, err := conn.Write(text)
			labtest.Check(t, err)
			_, err = io.ReadFull(conn.Reader, make([]byte, len(text)))
			labtest.Check(t, err)
		}
	}
}

func TestWireGuardNeverSendsClearText(t *testing.T) {
	t.Parallel()
	d := newDuo(t, lab.Options{Stack: lab.Dual, Backend: lab.BackendOf(subnet.HostGW)})
	if !d.showsOnUnderlay(t, d.echo(t)) {
		t.Fatal("without encryption, the capture should hold the payload")
	}
	// With its port taken, the device cannot work, and host-gw's routes must go all the same.
	node := d.Nodes[0]
	labtest.Check(t, node.Serve(svc.UDP, 51820))
	labtest.Twill(t, node, "network", "set", "--backend", "wireguard", "--force")
	labtest.Problem(t, node, "something else listens on UDP port 51820")
	labtest.Eventually(t, func() error {
		if routes := labtest.Sh(t, node.Host, "ip route show proto 116"); strings.Contains(routes, "eth0") {
			return fmt.Errorf("the routes are:\n%s", routes)
		}
		return nil
	})
	datagram := func(text []byte) {
		_, err := labtest.Dial(t, d.client.Host, lab.At(svc.UDP, d.server.Addrs[0], labtest.EchoPort)).Write(text)
		labtest.Check(t, err)
		time.Sleep(labtest.Glance())
	}
	if d.showsOnUnderlay(t, datagram) {
		t.Error("a node whose device does not work sent clear text")
	}

	node.Silence()
	d.works(t)
	if d.showsOnUnderlay(t, d.echo(t)) {
		t.Error("the underlay holds a pod's payload")
	}
	labtest.Check(t, node.Stop())
	labtest.Sh(t, node.Host, "ip link del flannel-wg")
	if d.showsOnUnderlay(t, datagram) {
		t.Error("a node without its device and its daemon sent clear text")
	}
}

func TestWireGuardKeepsItsKeyToItself(t *testing.T) {
	psk := base64.StdEncoding.EncodeToString(bytes.Repeat([]byte{7}, subnet.KeySize))
	d := newWireGuardDuo(t, lab.IPv4, `,"ListenPort":4000,"PersistentKeepaliveInterval":25,"PSK":"`+psk+`"`)
	node := d.Nodes[0]
	read := func() string {
		text, err := os.ReadFile(node.Paths.WireGuardKey())
		var file struct{ PrivateKey string }
		labtest.Check(t, errors.Join(err, json.Unmarshal(text, &file)))
		return file.PrivateKey
	}
	key := read()
	if info, err := os.Stat(node.Paths.WireGuardKey()); err != nil || info.Mode().Perm() != 0o600 || len(key) != len(psk) {
		t.Errorf("the key's file is %v, %v, with a key of %d letters", info, err, len(key))
	}
	for _, line := range []string{"status -o json", "trace client web -o json", "network show", "doctor -o json"} {
		if out, _ := node.Twill(strings.Fields(line)...); strings.Contains(out+node.Log(), key) || strings.Contains(out+node.Log(), psk) {
			t.Errorf("twill %s, or the log, shows a secret", line)
		}
	}
	labtest.Check(t, errors.Join(node.Stop(), node.Reboot(1)))
	labtest.Start(t, node)
	d.client = labtest.Pod(t, node, "again")
	if d.works(t); read() != key {
		t.Error("the key has changed with a reboot")
	}
	labtest.Check(t, node.Stop())
	if labtest.Twill(t, node, "reset", "--force"); statefile.Exists(node.Paths.WireGuardKey()) {
		t.Error("reset has left the key")
	}
}

func TestWireGuardRestart(t *testing.T) {
	d := newWireGuardDuo(t, lab.IPv4, "")
	// The kernel loses no datagram, in either direction. Without it, connections go on.
	protocol := map[bool]svc.Protocol{true: svc.UDP, false: svc.TCP}[strings.Contains(d.Nodes[0].Log(), "inKernel=true")]
	defer keepAsking(t, on(labtest.Dial(t, d.client.Host, d.web(protocol))))()
	for _, n := range d.Nodes {
		n.Kill()
		time.Sleep(labtest.Glance())
		labtest.Start(t, n)
		d.works(t)
	}
}

func TestWireGuardModes(t *testing.T) {
	for mode, over := range map[string]int{"ipv4": 0, "ipv6": 1, "auto": 0} {
		t.Run(mode, func(t *testing.T) {
			labtest.Costly(t)
			d := newWireGuardDuo(t, lab.Dual, `,"Mode":"`+mode+`"`)
			capture, err := d.Nodes[0].Capture()
			labtest.Check(t, err)
			labtest.ReachPod(t, d.client.Host, d.server.Host)
			packets, err := capture.Stop()
			labtest.Check(t, err)
			packets = slices.DeleteFunc(packets, func(p lab.Packet) bool { return p.Link != "eth0" || !p.Outgoing || !p.UDP })
			want := lab.At(svc.UDP, d.Nodes[1].Addrs[over], 51820).Addr
			if len(packets) == 0 || slices.ContainsFunc(packets, func(p lab.Packet) bool { return p.To != want }) {
				t.Errorf("want only packets to %s, among %+v", want, packets)
			}
			for _, addr := range d.server.Addrs {
				labtest.Contains(t, labtest.Twill(t, d.Nodes[0], "trace", "client", lab.At(svc.TCP, addr, labtest.EchoPort).Addr.String(), "-o", "json"), want.String())
			}
		})
	}
}
