package peerdata

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"testing"

	"twill/backend"
	"twill/subnet"
)

const sample = `{"PublicKey":"AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=","Port":%d}`

func TestEndpoint(t *testing.T) {
	underlay := backend.Underlay{subnet.IPv6: {PublicIP: netip.MustParseAddr("2001:db8::1")}}
	for _, tc := range []struct {
		mode     subnet.WireGuardMode
		v4, v6   string
		port     int
		inner    subnet.Family
		endpoint string
	}{
		{subnet.Separate, "10.0.0.2", "fd01::2", 7, subnet.IPv4, "10.0.0.2:7"},
		{subnet.Separate, "10.0.0.2", "fd01::2", 7, subnet.IPv6, "[fd01::2]:14"},
		{subnet.Separate, "10.0.0.2", "fd01::2", 0, subnet.IPv6, "[fd01::2]:51821"},
		{subnet.OverIPv4, "10.0.0.2", "2001:db8::2", 7, subnet.IPv6, "10.0.0.2:7"},
		{subnet.OverIPv6, "192.0.2.2", "fd01::2", 7, subnet.IPv4, "[fd01::2]:7"},
		{subnet.OverEither, "192.0.2.2", "2001:db8::2", 0, subnet.IPv6, "192.0.2.2:51820"},
		{subnet.OverEither, "10.0.0.2", "2001:db8::2", 7, subnet.IPv4, "[2001:db8::2]:7"},
		{subnet.OverEither, "10.0.0.2", "fd01::2", 7, subnet.IPv6, "10.0.0.2:7"},
	} {
		peer := subnet.Lease{Blocks: []subnet.Block{
			{Subnet: netip.MustParsePrefix("10.244.2.0/24"), PublicIP: netip.MustParseAddr(tc.v4), BackendData: fmt.Appendf(nil, sample, tc.port)},
			{Subnet: netip.MustParsePrefix("fd00:2::/64"), PublicIP: netip.MustParseAddr(tc.v6), BackendData: fmt.Appendf(nil, sample, 2*tc.port)},
		}}
		c := subnet.BackendConfig{Type: subnet.WireGuard, Mode: tc.mode, Port: 51820, PortV6: 51821}
		if got := Endpoint(c, underlay, peer, tc.inner); got.String() != tc.endpoint {
			t.Errorf("%+v: got %s", tc, got)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add(fmt.Appendf(nil, sample, 51820))
	f.Add([]byte(`{"VNI":1,"VtepMAC":"5A:11:22:33:44:55"}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		if mac, err := ParseMAC(data); HasMAC(data, mac[:]) != (err == nil) {
			t.Errorf("%q gives %x, %v", data, mac, err)
		}
		if w, err := ParseWireGuard(data); err == nil && (len(w.PublicKey) != subnet.KeySize || !json.Valid(data)) {
			t.Errorf("%q gives %+v", data, w)
		}
	})
}
