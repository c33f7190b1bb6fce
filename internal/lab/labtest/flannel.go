package labtest

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"twill/internal/lab"
	"twill/internal/linux/kernel"
	"twill/internal/node/statefile"
)

// FlannelArgs returns a command line for flanneld on a node, in the spelling of Go's flag package.
func (b *Bed) FlannelArgs(n *lab.Node) []string {
	args := []string{"-etcd-endpoints=" + b.EtcdURL().String(), "-ip-masq", "-iface", "eth0", "--subnet-file=" + n.Paths.SubnetFile, "-v", "1", "-iptables-resync=5"}
	if b.Kube != nil {
		args = append(args, "-kube-subnet-mgr", "-kubeconfig-file", b.Kube.Kubeconfig("admin"), "-net-config-path", b.Kube.NetworkFile)
	}
	return args
}

// InstallFlannel puts flannel's plugin, and those that it works with, in a folder.
func InstallFlannel(t testing.TB, dir string) {
	t.Helper()
	for name, path := range map[string]string{"flannel": Peer(t, "FLANNEL_CNI"), "bridge": Plugin(t, "bridge"), "host-local": Plugin(t, "host-local"), "portmap": Plugin(t, "portmap")} {
		if link := filepath.Join(dir, name); !statefile.Exists(link) {
			Check(t, errors.Join(os.MkdirAll(dir, 0o755), os.Symlink(path, link)))
		}
	}
}

// StartFlannel runs the real flanneld on a node, and sets the node up so that flannel's own plugin
// makes its pods.
func (b *Bed) StartFlannel(t testing.TB, n *lab.Node) {
	t.Helper()
	Check(t, n.StartProcess(b.Flanneld(t, n)))
	Eventually(t, func() error {
		_, err := os.Stat(n.Paths.SubnetFile)
		return err
	})
}

// Flanneld does the setting up, and returns the command.
func (b *Bed) Flanneld(t testing.TB, n *lab.Node) *exec.Cmd {
	t.Helper()
	flanneld, p := exec.Command(Peer(t, "FLANNELD"), b.FlannelArgs(n)...), n.Paths
	flanneld.Env = append(os.Environ(), "NODE_NAME="+n.Name, "WIREGUARD_KEY_FILE="+p.FlannelKey())
	Tool(t, "iptables")
	if _, err := kernel.BridgeNetfilter(true).Get(); err != nil {
		Check(t, kernel.LoadModule("br_netfilter")) // Flanneld exits without it.
	}
	InstallFlannel(t, p.CNIBinDir)
	_, err := statefile.Write(p.Conflist(), fmt.Appendf(nil, `{"name":"cbr0","cniVersion":"0.3.1","plugins":[{"type":"flannel","subnetFile":%q,"dataDir":%q,
		"ipam":{"dataDir":%q},"delegate":{"hairpinMode":true,"isDefaultGateway":true}},{"type":"portmap","capabilities":{"portMappings":true}}]}`,
		p.SubnetFile, filepath.Join(p.CNIDataDir, "flannel"), filepath.Join(p.CNIDataDir, "networks")), 0o644)
	Check(t, errors.Join(err, statefile.Remove(p.SubnetFile)))
	return flanneld
}

// StartKubeProxy runs the real kube-proxy on a node, until the test ends or stop is called.
func (k *Kube) StartKubeProxy(t testing.TB, n *lab.Node, mode string, flags ...string) (pid int, stop func()) {
	t.Helper()
	var networks []string
	for _, addr := range k.cluster.Stack.Pick("10.244.0.0", "fd00:10:244::") {
		bits := 16
		if addr.Is6() {
			bits = 56
		}
		networks = append(networks, netip.PrefixFrom(addr, bits).String())
	}
	// The limit on tracked connections is the real machine's.
	proxy := exec.Command(KubeProgram(t, "kube-proxy"), append(flags, "--kubeconfig", k.Kubeconfig("kube-proxy"), "--proxy-mode", mode,
		"--hostname-override", n.Name, "--cluster-cidr", strings.Join(networks, ","), "--conntrack-max-per-core=0", "--oom-score-adj=0")...)
	log := new(bytes.Buffer)
	proxy.Stderr, proxy.SysProcAttr = log, &syscall.SysProcAttr{Setpgid: true}
	Check(t, n.Do(proxy.Start))
	// Its group holds any nft or iptables-restore that is still at work.
	stop = sync.OnceFunc(func() { _, _ = syscall.Kill(-proxy.Process.Pid, syscall.SIGKILL), proxy.Wait() })
	t.Cleanup(func() {
		if stop(); t.Failed() {
			t.Logf("the end of kube-proxy's log:\n%s", log.Bytes()[max(log.Len()-2000, 0):])
		}
	})
	return proxy.Process.Pid, stop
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
