// Package peerdata reads what the backends tell their peers in a lease, for them and for diagnosis.
package peerdata

import (
	"cmp"
	"encoding/json"
	"errors"
	"net"
	"net/netip"

	"twill/backend"
	"twill/subnet"
)

// A MAC is a VXLAN device's.
type MAC [6]byte

// ParseMAC reads the vxlan backend's data.
func ParseMAC(data json.RawMessage) (MAC, error) {
	var fields struct{ VtepMAC string }
	if json.Unmarshal(data, &fields) == nil {
		if addr, _ := net.ParseMAC(fields.VtepMAC); len(addr) == len(MAC{}) && addr[0]&1 == 0 && MAC(addr) != (MAC{}) {
			return MAC(addr), nil
		}
	}
	return MAC{}, errors.New("its lease has no usable VtepMAC; restart its daemon")
}

// HasMAC reports whether the vxlan backend's data names a MAC.
func HasMAC(data json.RawMessage, addr net.HardwareAddr) bool {
	mac, err := ParseMAC(data)
	return err == nil && len(addr) == len(mac) && MAC(addr) == mac
}

// WireGuard is that backend's data. A port of 0 is the one that the network config has.
type WireGuard struct {
	PublicKey []byte
	Port      uint16
}

// ParseWireGuard reads it.
func ParseWireGuard(data json.RawMessage) (w WireGuard, _ error) {
	if json.Unmarshal(data, &w) != nil || len(w.PublicKey) != subnet.KeySize {
		return WireGuard{}, errors.New("its lease has no usable PublicKey; restart its daemon")
	}
	return w, nil
}

// Endpoint returns where the tunnel's packets go that carry one family to a node with some blocks.
func Endpoint(c subnet.BackendConfig, underlay backend.Underlay, peer subnet.Lease, inner subnet.Family) netip.AddrPort {
	outer := inner
	if c.SharesDevice() {
		outer, inner = chooseFamily(c.Mode, underlay, peer), subnet.IPv4
	}
	// The IPv6 port that flannel publishes for a shared device is not the one that it listens on.
	listening, _ := peer.Block(inner)
	published, _ := ParseWireGuard(listening.BackendData) // Other backends publish no port.
	reached, _ := peer.Block(outer)
	return netip.AddrPortFrom(reached.PublicIP, cmp.Or(published.Port, c.PortOf(inner)))
}

func chooseFamily(mode subnet.WireGuardMode, underlay backend.Underlay, peer subnet.Lease) subnet.Family {
	v4, has4 := peer.Block(subnet.IPv4)
	v6, has6 := peer.Block(subnet.IPv6)
	onlyIPv6IsPublic := v4.PublicIP.IsPrivate() && !v6.PublicIP.IsPrivate() && !underlay[subnet.IPv6].PublicIP.IsPrivate()
	if has6 && (!has4 || mode == subnet.OverIPv6 || mode == subnet.OverEither && onlyIPv6IsPublic) {
		return subnet.IPv6
	}
	return subnet.IPv4
}
