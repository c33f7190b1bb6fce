package kubeapi

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestTheServerIsFoundFromTheKubelet(t *testing.T) {
	root := t.TempDir()
	write := func(path, server string) {
		t.Helper()
		text := `{apiVersion: v1, kind: Config, clusters: [{name: c, cluster: {server: "` + server + `"}}],
  users: [{name: u, user: {token: secret}}]}`
		path = filepath.Join(root, path)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(text), 0o600)); err != nil {
			t.Fatal(err)
		}
	}
	// A mount of a file that was missing leaves such a folder.
	if err := os.MkdirAll(filepath.Join(root, "etc/kubernetes/kubelet.conf"), 0o700); err != nil {
		t.Fatal(err)
	}
	if server, _, err := FindServer(root, KubeletConfigs(nil)); err == nil {
		t.Errorf("found %q on a machine with no kubeconfig", server)
	}
	write("/var/lib/rancher/k3s/agent/kubelet.kubeconfig", "https://usual")
	write("/data/own.conf", "https://own")
	write("/data/plain.conf", "http://plain")
	write("/data/broken.conf", `"`)
	if err := os.Symlink("/data", filepath.Join(root, "link")); err != nil {
		t.Fatal(err)
	}
	for line, want := range map[string]string{
		"kubelet --bootstrap-kubeconfig=/data/plain.conf --kubeconfig=/data/own.conf": "https://own",
		"kubelet --kubeconfig /missing --kubeconfig /link/own.conf":                   "https://own",
		"kubelet --kubeconfig=/data/plain.conf":                                       "https://usual",
		"kubelet --kubeconfig=/data/broken.conf":                                      "https://usual",
		"kubelet --kubeconfig":                                                        "https://usual",
	} {
		server, _, err := FindServer(root, KubeletConfigs([][]string{strings.Fields(line)}))
		if server != want {
			t.Errorf("%q gives %q and %v, want %q", line, server, err, want)
		}
		out := filepath.Join(t.TempDir(), "out")
		if err := WriteServer(out, server); err != nil {
			t.Fatal(err)
		}
		if got := (Settings{AddressFrom: []string{out}}).findServer(); got != want {
			t.Errorf("the daemon reads %q from the copy, want %q", got, want)
		}
	}
}
