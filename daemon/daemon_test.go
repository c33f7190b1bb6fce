package daemon

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"twill/backend"
	"twill/internal/control/store"
	"twill/internal/node/layout"
	"twill/internal/node/statefile"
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
	if got := subnetFile(network, lease, 1430, false); string(got) != want {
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

func TestStateKeepsItsIdentityAndNoPassword(t *testing.T) {
	paths := layout.Under(t.TempDir())
	first, err := openState(paths)
	if err != nil {
		t.Fatal(err)
	}
	first.update(newHealth(DefaultConfig().Log), func(s *savedState) {
		s.setLease(subnet.Lease{}, backend.Underlay{}, store.Settings{Username: "twill", Password: "sesame"})
	})
	first.close()
	file := filepath.Join(paths.StateDir, networkFile)
	if text, err := os.ReadFile(file); !strings.Contains(string(text), `"twill"`) || strings.Contains(string(text), "sesame") {
		t.Errorf("the saved state is %s, %v", text, err)
	}
	for content, want := range map[string]error{"cut off": nil, `{"version":2}`: statefile.ErrNewer} {
		if err := os.WriteFile(file, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
		second, err := openState(paths)
		if !errors.Is(err, want) || err == nil && second.id != first.id {
			t.Errorf("with the saved state %q: %+v, %v", content, second, err)
		}
		if err == nil {
			second.close()
		}
	}
}

func TestConntrackLimit(t *testing.T) {
	for cores, want := range map[int]int{1: 131072, 8: 262144, 128: 1048576} {
		if got := conntrackLimit(32768, cores); got != want {
			t.Errorf("%d cores: %d, want %d", cores, got, want)
		}
	}
}
