package kernel

import (
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

func TestALastAttributeNeedsNoPadding(t *testing.T) {
	if got := attributes([]byte{6, 0, 1, 0, 10, 244}, 0)[1]; string(got) != "\x0a\xf4" {
		t.Errorf("read %v, want [10 244]", got)
	}
}

func FuzzEvent(f *testing.F) {
	f.Add(uint16(unix.RTM_DELROUTE), []byte{2, 24, 0, 0, 254, Protocol, 0, 1, 0, 0, 0, 0, 8, 0, 1, 0, 10, 244, 1, 0})
	f.Add(uint16(unix.RTM_DELROUTE), []byte{2, 24, 0, 0, 254, Protocol, 0, 1, 0, 0, 0, 0, 6, 0, 1, 0, 10, 244}) // not padded
	f.Fuzz(func(t *testing.T, kind uint16, data []byte) {
		if e, matters := parseEvent(syscall.NetlinkMessage{Header: syscall.NlMsghdr{Type: kind}, Data: data}, linkTable{0: {name: "flannel.1", kind: "vxlan"}}); matters && e.Subject == Anything {
			t.Fatalf("%+v is about nothing", e)
		}
	})
}
