package setup

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"twill/internal/linux/kernel"
	"twill/internal/node/statefile"
)

func TestChosenRangesCollideWithNothing(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var routes []kernel.Destination
		for range rapid.IntRange(0, 20).Draw(t, "routes") {
			addr := netip.AddrFrom4([4]byte{10, rapid.Byte().Draw(t, "second"), rapid.Byte().Draw(t, "third")})
			routes = append(routes, kernel.Destination{Prefix: netip.PrefixFrom(addr, rapid.IntRange(8, 24).Draw(t, "bits")).Masked()})
		}
		r, err := chooseRanges(Ranges{}, netip.IPv4Unspecified(), routes)
		if err != nil || r.Pods[0].Overlaps(r.Services[0]) || slices.ContainsFunc(routes, func(d kernel.Destination) bool {
			return d.Prefix.Overlaps(r.Pods[0]) || d.Prefix.Overlaps(r.Services[0])
		}) {
			t.Fatalf("chose %v, %v", r, err)
		}
	})
}

func TestNoFreeRange(t *testing.T) {
	var routes []kernel.Destination
	for _, text := range []string{"10.0.0.0/8", "172.16.0.0/12", "192.168.1.0/24"} {
		routes = append(routes, kernel.Destination{Prefix: netip.MustParsePrefix(text)})
	}
	if _, err := chooseRanges(Ranges{}, netip.IPv4Unspecified(), routes); !strings.Contains(fmt.Sprint(err), "--network") {
		t.Errorf("got %v", err)
	}
}

func TestConfigKeepsWhatTheOperatorWrote(t *testing.T) {
	path := filepath.Join(t.TempDir(), "twill.yaml")
	for before, want := range map[string]string{
		"# Mine.\nzone: a # Why.\nv: 1\n": "# Mine.\nzone: 'b: #c' # Why.\nv: 1\niface:\n    - eth0\n    - \"null\"\n",
		configHeader:                      configHeader + "iface:\n    - eth0\n    - \"null\"\nzone: 'b: #c'\n",
	} {
		if err := os.WriteFile(path, []byte(before), 0o600); err != nil {
			t.Fatal(err)
		}
		for _, first := range []bool{true, false} {
			changed, err := WriteConfig(path, map[string][]string{"zone": {"b: #c"}, "iface": {"eth0", "null"}})
			if got, _ := os.ReadFile(path); string(got) != want || changed != first || err != nil {
				t.Errorf("%q became %q, changed %t, %v; want %q", before, got, changed, err, want)
			}
		}
		if err := RemoveConfig(path); err != nil || statefile.Exists(path) == (before == configHeader) {
			t.Errorf("after a reset, %q exists: %t, %v", before, statefile.Exists(path), err)
		}
	}
}

func TestProgramStaysTextInAUnit(t *testing.T) {
	if text, err := DaemonUnit.render("/opt/my 100%/twill"); !strings.Contains(string(text), `ExecStart="/opt/my 100%%/twill" daemon`) {
		t.Errorf("got %s, %v", text, err)
	}
	for _, program := range []string{"/opt/a\nExecStartPre=b", "/home/user/twill"} {
		if _, err := DaemonUnit.render(program); err == nil {
			t.Errorf("%q was accepted", program)
		}
	}
}
