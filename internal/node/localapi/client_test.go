package localapi

import (
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"testing"
)

func TestGetAgainstARealServer(t *testing.T) {
	socket := filepath.Join(t.TempDir(), "s")
	if _, err := Get[Network](t.Context(), socket, PathNetwork); !errors.Is(err, ErrNoDaemon) {
		t.Errorf("with no socket: %v, want ErrNoDaemon", err)
	}

	mux := http.NewServeMux()
	mux.HandleFunc("/long", func(w http.ResponseWriter, _ *http.Request) {
		// An answer of this size would be chunked under HTTP/1.1.
		_, _ = io.WriteString(w, `{"mtu":1450`+strings.Repeat(" ", 1<<20)+`}`)
	})
	mux.HandleFunc("/refused", func(w http.ResponseWriter, _ *http.Request) {
		http.Error(w, `{"reason":"no network config"}`, http.StatusServiceUnavailable)
	})
	listener, err := net.Listen("unix", socket)
	if err != nil {
		t.Fatal(err)
	}
	server := &httptest.Server{Listener: listener, Config: &http.Server{Handler: mux}}
	server.Start()
	defer server.Close()

	if got, err := Get[Network](t.Context(), socket, "/long"); err != nil || got.MTU != 1450 {
		t.Errorf("/long = %+v, %v, want MTU 1450", got, err)
	}
	for path, want := range map[string]string{"/refused": "no network config", "/unknown": "older release"} {
		var refusal *Error
		if _, err := Get[Network](t.Context(), socket, path); !errors.As(err, &refusal) || !strings.Contains(refusal.Reason, want) {
			t.Errorf("%s = %v, want a refusal with %q", path, err, want)
		}
	}
}

func FuzzParseAnswer(f *testing.F) {
	f.Add([]byte("HTTP/1.0 200 OK\r\n\r\n{\"mtu\":1450}"))
	f.Add([]byte("HTTP/1.0 503 Service Unavailable\r\nA: b\r\n\r\n{\"reason\":\"x\"}"))
	f.Fuzz(func(t *testing.T, answer []byte) {
		if _, err := parseAnswer(answer); err == nil && !strings.Contains(string(answer), " 200") {
			t.Errorf("%q was taken for a success", answer)
		} else if err != nil && err.Error() == "" {
			t.Errorf("%q gave an error that says nothing", answer)
		}
	})
}
