package takeover

import (
	"fmt"
	"strings"
	"testing"

	"twill/subnet"
)

func TestSubnetFile(t *testing.T) {
	network, err := subnet.ParseConfig([]byte(`{"Network":"10.244.0.0/16","EnableIPv6":true,"IPv6Network":"fd00:10:244::/56"}`))
	if err != nil {
		t.Fatal(err)
	}
	lease := subnet.Lease{Blocks: []subnet.Block{{Subnet: network.Ranges[0].First}, {Subnet: network.Ranges[1].First}}}
	const want = "FLANNEL_NETWORK=10.244.0.0/16\nFLANNEL_SUBNET=10.244.1.1/24\nFLANNEL_IPV6_NETWORK=fd00:10:244::/56\n" +
		"FLANNEL_IPV6_SUBNET=fd00:10:244:1::1/64\nFLANNEL_MTU=1430\nFLANNEL_IPMASQ=false\n"
	if got := SubnetFile(network, lease, 1430, false); string(got) != want {
		t.Errorf("got %q, want %q", got, want)
	}
	if got := parseSubnetFile(strings.ReplaceAll(want, "\n", "\r\n")); fmt.Sprint(got) != fmt.Sprint(lease.Subnets()) {
		t.Errorf("it reads back as %v", got)
	}
}

func FuzzSubnetFile(f *testing.F) {
	f.Add("FLANNEL_SUBNET=\"10.244.1.1/24\"\nFLANNEL_IPV6_SUBNET=fd00::1/64")
	f.Fuzz(func(t *testing.T, text string) {
		for _, p := range parseSubnetFile(text) {
			if !p.IsValid() || p != p.Masked() {
				t.Fatalf("read %s", p)
			}
		}
	})
}
