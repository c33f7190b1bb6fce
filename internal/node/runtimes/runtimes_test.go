package runtimes

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"twill/internal/node/statefile"
)

func TestFind(t *testing.T) {
	const config = "etc/containerd/config.toml"
	for name, tc := range map[string]struct {
		files map[string]string
		want  string
	}{
		"no runtime":       {nil, "{[] []  }"},
		"containerd 1":     {map[string]string{config: "[plugins.'io.containerd.grpc.v1.cri'.cni]\nbin_dir='/usr/lib/cni'\nconf_dir='/etc/cni/net.d/'"}, "{[/usr/lib/cni] []  }"},
		"containerd 2":     {map[string]string{config: "[plugins.'io.containerd.cri.v1.runtime'.cni]\nbin_dirs=['/a','/b']\nconf_dir='/c'"}, "{[/a] [/c]  }"},
		"among the usual":  {map[string]string{config: "[plugins.cri.cni]\nbin_dirs=['/a','/opt/cni/bin']"}, "{[] []  }"},
		"a broken config":  {map[string]string{config: "[plugins"}, "{[] []  }"},
		"nerdctl's first":  {map[string]string{"usr/local/bin/nerdctl": "", "usr/libexec/cni/bridge": "", "usr/lib/cni/bridge": ""}, "{[/usr/libexec/cni] []  }"},
		"nomad and podman": {map[string]string{"usr/bin/nomad": "", "usr/bin/podman": ""}, "{[] [/opt/cni/config] /usr/local/libexec/netavark /etc/containers/networks/cbr0.json}"},
	} {
		root := t.TempDir()
		for path, text := range tc.files {
			if _, err := statefile.Write(filepath.Join(root, path), []byte(text), 0o644); err != nil {
				t.Fatal(err)
			}
		}
		if got := strings.ReplaceAll(fmt.Sprint(Find(root)), root, ""); got != tc.want {
			t.Errorf("%s: got %s, want %s", name, got, tc.want)
		}
	}
}
