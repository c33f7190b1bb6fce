package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"twill/daemon/internal/routing"
	"twill/internal/bridge"
	"twill/internal/kernel"
	"twill/internal/layout"
	"twill/internal/podrun"
	"twill/internal/pods"
	"twill/internal/statefile"
	"twill/internal/store"
	"twill/subnet"
	"twill/subnet/etcd"
)

// ResetOptions says what Reset works on.
type ResetOptions struct {
	Paths layout.Paths
	// Store overrides the settings that the daemon last used. Those do not keep the password.
	Store store.Settings
	// Force goes on although pods are running, or the subnet cannot be given back.
	Force bool
}

// Reset gives the node's subnet back and removes all that twill made on it. The daemon must not be
// running. It returns the subnets that stay reserved since the store could not be reached.
func Reset(ctx context.Context, o ResetOptions) (kept subnet.Lease, err error) {
	p := o.Paths
	s, err := lockState(p)
	if err != nil {
		return kept, err
	}
	defer s.close()
	// Devices and files have flannel's names, and are ours only if a daemon has served here.
	served := len(s.saved.Lease.Blocks) > 0
	ports, err := bridge.Ports()
	if err != nil {
		return kept, err
	}
	if served && len(ports) > 0 && !o.Force {
		return kept, fmt.Errorf("%d pods are running; stop them, or cut them off with --force", len(ports))
	}
	if served {
		if err := release(ctx, s.saved, o.Store); err != nil && !o.Force {
			return kept, fmt.Errorf("give the node's subnet back: %w; --force resets the node and leaves the subnet reserved", err)
		} else if err != nil {
			kept = s.saved.Lease
		}
	}
	// The list goes first, so that no runtime starts another pod.
	errs := []error{statefile.Remove(p.Conflist())}
	if served {
		for _, port := range ports {
			errs = append(errs, kernel.DeleteLink(port.Attrs().Name))
		}
		errs = append(errs, pods.Erase(p), podrun.Forget(p),
			kernel.DeleteLink(layout.Bridge), removeTunnels(s.saved.Tunnels, subnet.Config{}), statefile.Remove(p.SubnetFile))
	}
	if target, _ := os.Readlink(loopbackPlugin(p)); target == layout.CNIPlugin {
		errs = append(errs, statefile.Remove(loopbackPlugin(p)))
	}
	errs = append(errs, routing.Remove(p), removeRoutes(), statefile.Remove(p.PluginBinary(), p.Socket()))
	// The state goes last, so that a reset that failed can be run again.
	if err := errors.Join(errs...); err != nil {
		return kept, err
	}
	err = statefile.Remove(filepath.Join(s.dir, networkFile), filepath.Join(s.dir, identityFile), filepath.Join(s.dir, lockFile))
	_ = statefile.Remove(p.StateDir, p.RunDir) // Unless they hold something of the operator's.
	return kept, err
}

func removeRoutes() error {
	_, err := kernel.SyncRoutes(nil, func(kernel.RouteKey, kernel.Route) bool { return true })
	return err
}

func release(ctx context.Context, saved savedState, given store.Settings) error {
	settings := saved.Store
	if len(given.Endpoints) > 0 {
		settings.Endpoints = given.Endpoints
	}
	settings.Prefix, settings.CAFile = cmp.Or(given.Prefix, settings.Prefix), cmp.Or(given.CAFile, settings.CAFile)
	settings.CertFile, settings.KeyFile = cmp.Or(given.CertFile, settings.CertFile), cmp.Or(given.KeyFile, settings.KeyFile)
	settings.Username, settings.Password = cmp.Or(given.Username, settings.Username), given.Password
	s, err := store.Open(settings)
	if err != nil {
		return err
	}
	defer s.Close()
	own, err := listCandidates()
	if err != nil {
		return err
	}
	// State that names another machine's address may have been copied from it.
	return etcd.New(s).Release(ctx, saved.Lease, own.with(saved.Uplinks...) == nil)
}
