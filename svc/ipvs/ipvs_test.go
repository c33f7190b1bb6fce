package ipvs

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"testing"

	"twill/internal/node/statefile"
	"twill/svc"
)

func frontend(port int) svc.Frontend {
	return svc.Frontend{Addr: netip.AddrPortFrom(netip.MustParseAddr("fd00::1"), uint16(port)), Protocol: svc.UDP}
}

func TestJournalIsReadBackAsWritten(t *testing.T) {
	dir := t.TempDir()
	j, again := newJournal(dir), newJournal(dir)
	err := j.load()
	for port := range 1500 { // enough to be compacted on the way
		r := &svc.Route{Frontend: frontend(port)}
		if port%4 == 0 {
			r.SourceRanges = []netip.Prefix{netip.MustParsePrefix("fd00::/8")}
		}
		j.add([]*svc.Route{r})
		if port%10 != 0 {
			j.remove(frontend(port))
		}
	}
	if err = errors.Join(err, j.failure, again.load()); err != nil || len(j.ours) != 150 || !maps.Equal(j.ours, again.ours) || j.lines > 1500 {
		t.Errorf("wrote %d frontends in %d lines and read %d: %v", len(j.ours), j.lines, len(again.ours), err)
	}
	if len(j.restricted) != 75 || !maps.Equal(j.restricted, again.restricted) {
		t.Errorf("wrote %d frontends with source ranges and read %d", len(j.restricted), len(again.restricted))
	}
}

func TestJournalOfAnotherBootOrRelease(t *testing.T) {
	for head, want := range map[string]error{`{"version":1,"boot":"another"}`: nil, `{"version":2}`: statefile.ErrNewer} {
		j := newJournal(t.TempDir())
		if err := errors.Join(os.WriteFile(j.path, []byte(head+"\n+10.0.0.1:80/tcp\n"), 0o600), j.load()); !errors.Is(err, want) || len(j.ours) > 0 {
			t.Errorf("after %s: %v, %v", head, j.ours, err)
		}
	}
}

func FuzzJournal(f *testing.F) {
	f.Add("+10.0.0.1:80/tcp\n+[fd00::1]:53/udp\n-10.0.0.1:80/tcp\n\n+10.0.0.2:8")
	f.Fuzz(func(t *testing.T, text string) {
		ours, _ := parseEntries(text)
		for frontend := range ours {
			if again, _ := parseEntries(fmt.Sprintf("+%s\n", frontend)); !again[frontend] {
				t.Fatalf("%s cannot be read back", frontend)
			}
		}
	})
}
