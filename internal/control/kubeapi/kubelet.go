package kubeapi

import (
	"errors"
	"fmt"
	"io"
	"net/url"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
)

// usualKubeconfigs is where distributions keep the kubelet's kubeconfig. k3s and MicroK8s run the kubelet inside
// a program of their own, whose command line does not name the file.
var usualKubeconfigs = []string{
	"/var/lib/rancher/k3s/agent/kubelet.kubeconfig",
	"/var/snap/microk8s/current/credentials/kubelet.config",
	"/var/lib/rancher/rke2/agent/kubelet.kubeconfig",
	"/var/lib/k0s/kubelet.conf",
	"/etc/kubernetes/kubeconfig-kubelet",
	"/etc/kubernetes/kubelet.conf",
}

// KubeletConfigs returns the files that may be the kubelet's kubeconfig, the likeliest first, given the command
// lines of the kubelets that run.
func KubeletConfigs(commandLines [][]string) (paths []string) {
	for _, args := range commandLines {
		path := ""
		for i, arg := range args {
			if value, found := strings.CutPrefix(arg, "--kubeconfig="); found {
				path = value
			} else if arg == "--kubeconfig" && i+1 < len(args) {
				path = args[i+1]
			}
		}
		if path != "" {
			paths = append(paths, path)
		}
	}
	return append(paths, usualKubeconfigs...)
}

// FindServer returns the API server's address from the first of some kubeconfig files that has one, and that file.
// They are those of a machine whose files are below root.
func FindServer(root string, paths []string) (server, from string, err error) {
	var errs []error
	for _, path := range paths {
		server, err := readServer(root, path)
		if err == nil {
			return server, path, nil
		}
		errs = append(errs, fmt.Errorf("%s: %w", path, err))
	}
	return "", "", errors.Join(errs...)
}

func readServer(root, path string) (string, error) {
	const largest = 1 << 20
	file, err := openBelow(root, path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, largest))
	if err != nil {
		return "", err
	}
	config, err := clientcmd.Load(text)
	if err != nil {
		// The parser's own message may quote the file, which holds a key.
		return "", errors.New("it is not a kubeconfig")
	}
	cluster := currentCluster(config)
	if cluster == nil {
		return "", errors.New("it names no server")
	}
	// The service account's token goes to this address.
	if address, err := url.Parse(cluster.Server); err != nil || address.Scheme != "https" || address.User != nil {
		return "", errors.New("its server is not a plain https URL")
	}
	return cluster.Server, nil
}

// currentCluster also takes the only cluster of a file that has no current context.
func currentCluster(config *clientcmdapi.Config) *clientcmdapi.Cluster {
	if current := config.Contexts[config.CurrentContext]; current != nil {
		return config.Clusters[current.Cluster]
	}
	if len(config.Clusters) == 1 {
		for _, cluster := range config.Clusters {
			return cluster
		}
	}
	return nil
}

// openBelow follows absolute links as the machine below root would, where the kernel can: from Linux 5.6.
func openBelow(root, path string) (*os.File, error) {
	dir, err := os.Open(root)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	how := &unix.OpenHow{Flags: unix.O_RDONLY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT}
	fd, err := unix.Openat2(int(dir.Fd()), path, how)
	// EPERM is a seccomp filter that is older than the call, and EAGAIN a mount or rename meanwhile.
	if errors.Is(err, unix.ENOSYS) || errors.Is(err, unix.EPERM) || errors.Is(err, unix.EAGAIN) {
		return os.Open(filepath.Join(root, path))
	} else if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), path), nil
}

// WriteServer writes a kubeconfig that holds an address and no credential, for Settings.AddressFrom.
func WriteServer(path, server string) error {
	config := clientcmdapi.NewConfig()
	config.Clusters["cluster"] = &clientcmdapi.Cluster{Server: server}
	config.Contexts["cluster"] = &clientcmdapi.Context{Cluster: "cluster"}
	config.CurrentContext = "cluster"
	text, err := clientcmd.Write(*config)
	if err != nil {
		return err
	}
	return os.WriteFile(path, text, 0o600)
}
