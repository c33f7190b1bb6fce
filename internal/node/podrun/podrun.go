// Package podrun makes pods the way a container runtime does: through libcni, with the network
// list that the daemon installed.
package podrun

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"strings"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/invoke"
	current "github.com/containernetworking/cni/pkg/types/100"

	"twill/internal/linux/kernel"
	"twill/internal/linux/netns"
	"twill/internal/node/layout"
	"twill/internal/node/pods"
	"twill/internal/node/statefile"
)

// Spec is what a pod asks for. All of it is optional.
type Spec struct {
	Name      string
	Labels    map[string]string
	Addrs     []netip.Addr
	HostPorts []pods.HostPort
	// Namespace and UID, if set, are passed as a kubelet passes them.
	Namespace, UID string
}

// A Pod is a network namespace on the pod network.
type Pod struct {
	*netns.Namespace
	Addrs []netip.Addr

	cni     *libcni.CNIConfig
	list    *libcni.NetworkConfigList
	runtime *libcni.RuntimeConf
}

// Start makes a pod on the node whose network namespace the calling thread is in.
func Start(ctx context.Context, paths layout.Paths, spec Spec) (_ *Pod, err error) {
	// What a plugin prints beside its answer is shown only if it fails.
	quiet := &invoke.DefaultExec{RawExec: new(invoke.RawExec)}
	p := &Pod{cni: libcni.NewCNIConfigWithCacheDir([]string{paths.CNIBinDir}, paths.CNIDataDir, quiet)}
	if p.list, err = loadList(paths, spec.Labels); err != nil {
		return nil, err
	}
	if p.Namespace, err = netns.New(); err != nil {
		return nil, fmt.Errorf("%w; only root may start a pod", err)
	}
	p.runtime = spec.runtimeConf(p.Path())
	answer, err := p.cni.AddNetworkList(ctx, p.list, p.runtime)
	var result *current.Result
	if err == nil {
		result, err = current.NewResultFromResult(answer)
	}
	if err != nil {
		_ = p.Stop(context.WithoutCancel(ctx)) // The first error is the one to tell.
		return nil, err
	}
	for _, ip := range result.IPs {
		p.Addrs = append(p.Addrs, kernel.Addr(ip.Address.IP))
	}
	return p, nil
}

func loadList(paths layout.Paths, labels map[string]string) (*libcni.NetworkConfigList, error) {
	text, err := os.ReadFile(paths.Conflist())
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%w; the daemon writes it once it is ready: run `twill init` or `twill join`, or see `twill status`", err)
	} else if err != nil {
		return nil, err
	}
	list, err := libcni.NetworkConfFromBytes(text)
	if err != nil || len(list.Plugins) == 0 {
		return nil, errors.Join(fmt.Errorf("%s is not a CNI network list; delete it, and the daemon writes it anew", paths.Conflist()), err)
	}
	var pairs []map[string]string
	for key, value := range labels {
		pairs = append(pairs, map[string]string{"key": key, "value": value})
	}
	list.Plugins[0], err = libcni.InjectConf(list.Plugins[0], map[string]any{"args": map[string]any{"cni": map[string]any{"labels": pairs}}})
	return list, err
}

func (s Spec) runtimeConf(namespace string) *libcni.RuntimeConf {
	args := [][2]string{{"IgnoreUnknown", "1"}, {"K8S_POD_NAME", s.Name}}
	if s.Namespace != "" {
		args = append(args, [2]string{"K8S_POD_NAMESPACE", s.Namespace}, [2]string{"K8S_POD_UID", s.UID})
	}
	return &libcni.RuntimeConf{
		ContainerID: pods.TwillIDPrefix + strings.ToLower(rand.Text()), NetNS: namespace, IfName: "eth0",
		Args:           args,
		CapabilityArgs: map[string]any{"ips": s.Addrs, "portMappings": pods.Mappings(s.HostPorts)},
	}
}

// Check is CNI's CHECK. Like Stop, it is called in the node's namespace.
func (p *Pod) Check(ctx context.Context) error { return p.cni.CheckNetworkList(ctx, p.list, p.runtime) }

// Stop takes the pod off the network.
func (p *Pod) Stop(ctx context.Context) error {
	return errors.Join(p.cni.DelNetworkList(ctx, p.list, p.runtime), p.Close())
}

// Forget deletes what libcni remembers of the pods that were never stopped.
func Forget(paths layout.Paths) error {
	dir := filepath.Join(paths.CNIDataDir, "results")
	entries, _ := os.ReadDir(dir) // There is none before the first pod.
	var errs []error
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), layout.CNINetwork+"-"+pods.TwillIDPrefix) {
			errs = append(errs, statefile.Remove(filepath.Join(dir, entry.Name())))
		}
	}
	return errors.Join(errs...)
}
