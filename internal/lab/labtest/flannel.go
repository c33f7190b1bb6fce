package labtest

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"twill/internal/lab"
	"twill/internal/statefile"
)

// FlannelArgs returns a command line for flanneld on a node, in the spelling of Go's flag package.
func (b *Bed) FlannelArgs(n *lab.Node) []string {
	return []string{"-etcd-endpoints=" + b.EtcdURL().String(), "-ip-masq", "-iface", "eth0", "--subnet-file=" + n.Paths.SubnetFile, "-v", "1", "-iptables-resync=5"}
}

// StartFlannel runs the real flanneld on a node, and sets the node up so that flannel's own plugin
// makes its pods.
func (b *Bed) StartFlannel(t testing.TB, n *lab.Node) {
	t.Helper()
	flanneld, p := Peer(t, "FLANNELD"), n.Paths
	Tool(t, "iptables")
	Check(t, os.MkdirAll(p.CNIBinDir, 0o755))
	for name, path := range map[string]string{"flannel": Peer(t, "FLANNEL_CNI"), "bridge": Plugin(t, "bridge"), "host-local": Plugin(t, "host-local")} {
		Check(t, os.Symlink(path, filepath.Join(p.CNIBinDir, name)))
	}
	_, err := statefile.Write(p.Conflist(), fmt.Appendf(nil, `{"name":"cbr0","cniVersion":"0.3.1","plugins":[{"type":"flannel","subnetFile":%q,"dataDir":%q,
		"ipam":{"dataDir":%q},"delegate":{"hairpinMode":true,"isDefaultGateway":true}}]}`,
		p.SubnetFile, filepath.Join(p.CNIDataDir, "flannel"), filepath.Join(p.CNIDataDir, "networks")), 0o644)
	Check(t, errors.Join(err, n.StartProcess(exec.Command(flanneld, b.FlannelArgs(n)...))))
	Eventually(t, func() error {
		_, err := os.Stat(p.SubnetFile)
		return err
	})
}

// Plugin returns the path of one of the CNI reference plugins, and skips the test if there is none.
func Plugin(t testing.TB, name string) string {
	t.Helper()
	for _, dir := range append(filepath.SplitList(os.Getenv("CNI_PATH")), "/usr/lib/cni", "/usr/libexec/cni", "/opt/cni/bin") {
		if path := filepath.Join(dir, name); statefile.Exists(path) {
			return path
		}
	}
	Skip(t, Tools, "the CNI reference plugins are not installed")
	return ""
}
