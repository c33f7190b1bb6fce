package daemon

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"time"

	"twill/daemon/internal/routing"
	"twill/internal/linux/kernel"
	"twill/internal/netfilter/foreign"
	"twill/internal/node/layout"
	"twill/internal/node/statefile"
	"twill/internal/provision/takeover"
)

// BackOptions says how HandBack works.
type BackOptions struct {
	Paths layout.Paths
	// Wait is how long to wait for the daemon to stop and then, with twill's rules still at work,
	// for flannel and kube-proxy to install theirs. Without it nothing is waited for.
	Wait time.Duration
	// Force goes on although the pods' host ports cannot be handed over.
	Force bool
	// Waiting hears what is being waited for.
	Waiting func(string)
}

// HandBack leaves a node as flannel and kube-proxy need it. The bridge, the VXLAN device with its
// peers, the lease and the pods' addresses stay, and so does the plugin, which running pods may
// still be deleted through.
func HandBack(ctx context.Context, o BackOptions) (err error) {
	p := o.Paths
	ctx, cancel := context.WithTimeout(ctx, o.Wait)
	defer cancel()
	var s *state
	if err := o.await(ctx, func() (err error) {
		s, err = lockState(p)
		return err
	}); err != nil {
		return err
	}
	defer s.close()
	if !s.saved.served() {
		return errors.New("twill has not served this node, so there is nothing to hand back")
	}
	// flanneld cannot start its udp backend while our device is there.
	if slices.Contains(s.saved.Tunnels, layout.TUN) && !findRivals().flanneld {
		err = kernel.DeleteLink(layout.TUN)
	}
	if err == nil && o.Wait > 0 {
		if err = o.await(ctx, func() error { return successorsReady(s.saved) }); err != nil {
			err = fmt.Errorf("%w; twill's rules stay until then", err)
		}
	}
	if err != nil {
		return err
	}
	if statefile.Exists(p.Conflist()) {
		if err := takeover.ReturnHostPorts(context.WithoutCancel(ctx), p, s.saved.Lease.Subnets()); err != nil && !o.Force {
			return fmt.Errorf("%w; install portmap in %s, or end those ports with --force", err, p.CNIBinDir)
		}
	}
	lists := slices.DeleteFunc(slices.Clone(s.saved.Files), func(path string) bool { return filepath.Ext(path) == "" })
	return errors.Join(statefile.Remove(append(lists, p.Conflist(), p.ResolvConf(), setupPath(p))...), routing.Remove(p), removeOwnRoutes())
}

func (o BackOptions) await(ctx context.Context, try func() error) error {
	for told := ""; ; time.Sleep(rivalInterval / 2) {
		err := try()
		if err == nil || ctx.Err() != nil {
			return err
		}
		if err.Error() != told && o.Waiting != nil {
			told = err.Error()
			o.Waiting(told)
		}
	}
}

func successorsReady(saved savedState) error {
	found, err := foreign.Survey()
	running := findRivals()
	switch {
	case err != nil:
		return err
	case !running.flanneld || !found.Flannel:
		return errors.New("flanneld has not installed its rules on this node")
	case saved.Kubernetes && found.Engine != "" && (!running.kubeProxy || !found.KubeProxyLoaded):
		return errors.New("kube-proxy has not loaded the services on this node")
	}
	return nil
}

// removeOwnRoutes keeps the routes to peers, which flanneld takes as its own.
func removeOwnRoutes() error {
	return kernel.SyncRoutes(nil, func(_ kernel.RouteKey, r kernel.Route) bool { return !r.Gateway.IsValid() }, nil)
}
