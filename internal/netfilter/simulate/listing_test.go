package simulate

import (
	"net/netip"
	"strings"
	"testing"
)

func runListing(text string) Verdict {
	s, to := new(Ruleset), netip.MustParseAddrPort("10.244.2.2:8080")
	s.addLegacy("ip", "filter", strings.Split(text, "\n"))
	return s.Run(Forward, Packet{
		From: netip.MustParseAddrPort("10.244.1.2:0"), To: to, Original: to, In: "cni0", Out: "flannel.1", Mark: 0x40, Local: func(netip.Addr) bool { return false },
	})
}

func TestLegacyRulesAreJudged(t *testing.T) {
	const passes, dropped, unsure = "passes", "dropped", "unsure"
	for rule, want := range map[string]string{
		"-s 10.244.0.0/16 -j ACCEPT": passes, "! -s 10.244.0.0/16 -j ACCEPT": dropped, "-i cni+ -j ACCEPT": passes, "-i cni -j ACCEPT": dropped,
		"-p tcp -m tcp --dport 8000:8080 -j ACCEPT": passes, "-p tcp -m tcp ! --dport 8080 -j ACCEPT": dropped, "-p icmp -m icmp --icmp-type 8 -j ACCEPT": dropped,
		"-m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT": dropped, "-m state --state NEW -j ACCEPT": passes, "-m mark --mark 0x40/0x40 -j ACCEPT": passes,
		`-m comment --comment "-j ACCEPT \"" -j LOG`: dropped, "-j inner": passes, "-g empty": dropped,
		"-m set --match-set nodes src -j ACCEPT": unsure, "-m set --match-set nodes src -o eth0 -j ACCEPT": dropped, "-m set --match-set evil src -j DROP": dropped,
	} {
		v, got := runListing("-P FORWARD DROP\n-N inner\n-N empty\n-A FORWARD "+rule+"\n-A inner -j ACCEPT"), passes
		if v.Fate == Dropped {
			got = map[bool]string{false: dropped, true: unsure}[v.Unsure]
		}
		if got != want {
			t.Errorf("%s: %s, want %s", rule, got, want)
		}
	}
}

func FuzzLegacyListing(f *testing.F) {
	f.Add("-P FORWARD ACCEPT\n-N a\n-A FORWARD ! -i cni+ -p tcp --dport 1:2 -m comment --comment \"x y\" -j a\n-A a -m mark --mark 1/2 -g FORWARD")
	f.Fuzz(func(t *testing.T, text string) {
		if strings.Count(text, "\n") > 4 {
			t.Skip("the kernel refuses loops, which many rules could make slow")
		}
		if v := runListing(text); v.Fate != Passes && v.By.Table != "filter" {
			t.Fatalf("stopped by %+v", v.By)
		}
	})
}
