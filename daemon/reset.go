package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"

	"twill/daemon/internal/routing"
	"twill/internal/control/cluster"
	"twill/internal/control/server"
	"twill/internal/control/store"
	"twill/internal/linux/bridge"
	"twill/internal/linux/kernel"
	"twill/internal/node/identity"
	"twill/internal/node/layout"
	"twill/internal/node/podrun"
	"twill/internal/node/pods"
	"twill/internal/node/statefile"
	"twill/subnet"
	"twill/subnet/etcd"
)

// ResetOptions says what Reset works on.
type ResetOptions struct {
	Paths layout.Paths
	// Store overrides the settings that the daemon last used. Those do not keep the password.
	Store store.Settings
	// Force goes on although pods are running, the subnet cannot be given back, or the cluster ends.
	Force bool
	// StopDaemon, if set, ends that process. The reset may still be refused afterwards.
	StopDaemon func() error
	// Retire, if set, ends the daemon and the server for good, once nothing stands in the way.
	Retire func() error
}

// Reset takes the node out of its cluster and removes all that twill made on it. It returns the
// subnets that stay reserved since the store could not be reached.
func Reset(ctx context.Context, o ResetOptions) (kept subnet.Lease, err error) {
	p := o.Paths
	credential, _ := cluster.LoadCredential(p.StateDir) // With one that is damaged, the store cannot be reached.
	seat, _ := server.In(p.StateDir).Seat()
	last := credential != nil && len(credential.Servers) == 1 && credential.Servers[0] == seat.Address
	if last && !o.Force {
		return kept, errors.New("this is the cluster's last server, and its services and keys would be lost; take a `twill backup`, and pass --force")
	}
	if o.StopDaemon != nil {
		if err := o.checkNoPods(); err != nil {
			return kept, err
		}
		if err := o.StopDaemon(); err != nil {
			return kept, err
		}
	}
	s, err := lockState(p)
	if err != nil {
		return kept, err
	}
	defer s.close()
	if err := o.checkNoPods(); err != nil {
		return kept, err
	}
	if o.Retire == nil && server.In(p.StateDir).Running() {
		return kept, server.ErrRunning
	}
	if !last {
		if err := leave(ctx, s, credential, o.Store); err != nil && !o.Force {
			return kept, fmt.Errorf("leave the cluster: %w\n--force resets the node all the same, and leaves its subnet reserved", err)
		} else if err != nil {
			kept = s.saved.Lease
		}
	}
	if o.Retire != nil {
		err = o.Retire()
	}
	// The state goes last, so that a reset that failed can be run again.
	if err := errors.Join(err, dismantle(p, s.saved)); err != nil {
		return kept, err
	}
	if err := errors.Join(server.In(p.StateDir).Erase(), cluster.RemoveCredential(p.StateDir)); err != nil {
		return kept, err
	}
	err = statefile.Remove(filepath.Join(s.dir, networkFile), p.WireGuardKey(), identity.Path(s.dir), filepath.Join(s.dir, lockFile))
	_ = statefile.Remove(p.StateDir, p.RunDir) // Unless they hold something of the operator's.
	return kept, err
}

func (o ResetOptions) checkNoPods() error {
	ports, err := bridge.Ports()
	if len(ports) > 0 && !o.Force && peekState(o.Paths).served() {
		return fmt.Errorf("%d pods are running; stop them, or cut them off with --force", len(ports))
	}
	return err
}

// dismantle removes twill from the kernel, and from the folders that it shares with others.
func dismantle(p layout.Paths, saved savedState) error {
	errs := []error{removeInstalled(p, saved.Files)}
	if saved.served() {
		ports, err := bridge.Ports()
		for _, port := range ports {
			errs = append(errs, kernel.DeleteLink(port.Attrs().Name))
		}
		errs = append(errs, err, pods.Erase(p), podrun.Forget(p),
			kernel.DeleteLink(layout.Bridge), removeTunnels(saved.Tunnels, subnet.Config{}), statefile.Remove(p.SubnetFile, p.FlannelKey()))
	}
	return errors.Join(append(errs, routing.Remove(p), removeRoutes(), statefile.Remove(p.PluginBinary(), p.Socket(), p.ResolvConf(), setupPath(p)))...)
}

func removeRoutes() error {
	return kernel.SyncRoutes(nil, func(kernel.RouteKey, kernel.Route) bool { return true }, nil)
}

// leave frees the node's subnet and its place among the members.
func leave(ctx context.Context, node *state, credential *cluster.Credential, given store.Settings) error {
	if (!node.saved.served() || node.saved.Kubernetes) && credential == nil {
		return nil
	}
	settings := node.saved.Store.With(given)
	if credential != nil {
		settings = credential.Store()
	}
	s, err := store.Open(settings)
	if err != nil {
		return err
	}
	defer s.Close()
	own, err := listCandidates()
	if err != nil {
		return err
	}
	// State that names another machine's address may have been copied from one that is still running.
	if own.with(node.saved.Uplinks...) == nil {
		if _, live, _ := etcd.New(s).Census(ctx); live[node.id] {
			return nil
		}
	}
	if credential != nil {
		return credential.Remove(ctx, cmp.Or(node.id, credential.Member().ID))
	}
	return cluster.Free(ctx, s, node.id)
}
