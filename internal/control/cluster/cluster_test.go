package cluster

import (
	"net/netip"
	"reflect"
	"strings"
	"testing"
)

func FuzzToken(f *testing.F) {
	sample := Token{"abcdefgh", strings.Repeat("s", 26), "pppppppppppppppppppppppppppppppp", []netip.Addr{netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("2001:db8::1")}}
	if got, err := ParseToken("\ufeff " + sample.Text() + "\r\n"); err != nil || !reflect.DeepEqual(got, sample) {
		f.Fatalf("got %+v, %v", got, err)
	}
	f.Add(sample.Text())
	f.Fuzz(func(t *testing.T, text string) {
		token, err := ParseToken(text)
		if again, _ := ParseToken(token.Text()); err == nil && !reflect.DeepEqual(token, again) {
			t.Fatalf("%+v reads back as %+v", token, again)
		}
	})
}

func FuzzBackup(f *testing.F) {
	text, _ := BackupFormat.Encode(NewBackup([]byte(`{"Network":"10.244.0.0/16"}`)))
	f.Add(text)
	f.Add([]byte(`{"version":1,"secrets":{},"values":{"/config":"e30="}}`))
	f.Fuzz(func(t *testing.T, text []byte) {
		b, err := BackupFormat.Decode(text)
		if _, unusable := b.Network(); err != nil || unusable != nil {
			return
		}
		if err := b.MakeSoleServer(Member{ID: "self", Role: Server}); err != nil {
			t.Fatal(err)
		}
		for _, m := range b.Members() {
			if m.ID == "self" && m.Role == Server {
				return
			}
		}
		t.Fatal("the server is not among the members")
	})
}

func TestAdmit(t *testing.T) {
	at := netip.MustParseAddr("192.0.2.1")
	server := Member{ID: "s", Name: "s", Role: Server, Key: "s", Address: at}
	for want, tc := range map[string]struct{ asks, old Member }{
		"another key":     {Member{ID: "s", Name: "s", Key: "thief"}, server},
		"cannot move":     {Member{ID: "s", Name: "s", Key: "s", Role: Server, Address: at.Next()}, server},
		"has the address": {Member{ID: "n", Name: "n", Role: Server, Address: at}, Member{}},
		"a node named":    {Member{ID: "n", Name: "s"}, Member{}},
	} {
		if _, err := admit(tc.asks, tc.old, []Member{server}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v: %v, want %q", tc.asks, err, want)
		}
	}
	if got, err := admit(Member{ID: "s", Name: "new", Key: "s"}, server, []Member{server}); got != server || err != nil {
		t.Errorf("a server that joins as a worker becomes %+v, %v", got, err)
	}
}
