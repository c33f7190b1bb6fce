package trace

import (
	"fmt"
	"testing"
)

func TestParseDestination(t *testing.T) {
	for text, want := range map[string]string{
		"web": "web 0 <nil>", "default/web:53/udp": "default/web 53 udp", "pod/a/TCP": "pod/a 0 tcp", "fd00::1": "fd00::1 0 <nil>",
		"[FD00::1]": "fd00::1 0 <nil>", "[fd00::1]:80": "fd00::1 80 <nil>", "web:0": "", "web:65536": "", ":80": "", "web:80/icmp": "",
	} {
		got := ""
		if d, err := ParseDestination(text); err == nil {
			got = fmt.Sprint(d.Name, " ", d.Port, " ", d.Protocol)
		}
		if got != want {
			t.Errorf("%q: %q, want %q", text, got, want)
		}
	}
}

func FuzzDestination(f *testing.F) {
	f.Add("[fd00::1]:80/udp")
	f.Fuzz(func(t *testing.T, text string) {
		if d, err := ParseDestination(text); err == nil && d.Name == "" {
			t.Fatalf("accepted %+v", d)
		}
	})
}
