package subnet

import (
	"strings"
	"testing"
)

func TestIgnoredFieldsAreNamed(t *testing.T) {
	for fields, want := range map[string]string{
		`"backend":{"type":"vxlan","vni":2,"PSK":""}`:                    "",
		`"Type":"wireguard"`:                                             `"Type" has no effect: it belongs inside "Backend", and the backend is now udp`,
		`"ServiceNetwrok":"10.96.0.0/16"`:                                `"ServiceNetwrok" has no effect`,
		`"IPv6Network":"fd00::/56"`:                                      "EnableIPv6 is not true",
		`"EnableIPv4":false,"EnableIPv6":true,"IPv6Network":"fd00::/56"`: `"Network" has no effect`,
		`"Backend":{"Type":"udp","SubnetLen":25}`:                        `belongs outside "Backend"`,
		`"Backend":{"Type":"vxlan","PSK":"secret"}`:                      `"Backend.PSK" has no effect: the vxlan backend`,
	} {
		got := strings.Join(IgnoredFields([]byte(`{"Network":"10.244.0.0/16",`+fields+"}")), "\n")
		if !strings.Contains(got, want) || want == "" && got != "" || strings.Contains(got, "secret") {
			t.Errorf("with %s: got %q, want %q", fields, got, want)
		}
	}
}
