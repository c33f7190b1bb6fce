package bringup

import (
	"context"
	"errors"
	"net/netip"
	"slices"

	"twill/internal/control/cluster"
	"twill/internal/control/pki"
	"twill/internal/control/server"
	"twill/internal/control/store"
	"twill/internal/node/localapi"
	"twill/internal/provision/setup"
	leases "twill/subnet/etcd"
)

// TakeBackup reads a store. On twill's own servers it reads this machine's copy, and adds the authority's key.
func TakeBackup(ctx context.Context, s *store.Store, stateDir string) (cluster.Backup, error) {
	if !s.Own {
		return cluster.TakeBackup(ctx, s, false)
	}
	seat, err := server.In(stateDir).Seat()
	if errors.Is(err, server.ErrNoSeat) {
		err = errors.New("a backup holds the authority's key, which only servers have; run this on one")
	}
	if err != nil {
		return cluster.Backup{}, err
	}
	s.SetEndpoints(cluster.StoreURLs([]netip.Addr{seat.Address}))
	backup, err := cluster.TakeBackup(ctx, s, true)
	backup.Secrets = &seat.Secrets
	return backup, err
}

// RestoreEtcd fills the operator's own etcd, and starts nothing.
func (n *Node) RestoreEtcd(ctx context.Context, backup cluster.Backup, force bool) error {
	s, err := store.Open(n.Store)
	if err != nil {
		return setup.FlagErrorf("%w", err)
	}
	defer s.Close()
	_, err = leases.New(s).Config(ctx)
	if err == nil && !force {
		return errors.New("that etcd holds a cluster; replace it with --force")
	}
	if err != nil && !errors.Is(err, store.ErrNoConfig) {
		return err
	}
	return backup.Restore(ctx, s)
}

// Restore makes the machine the only server of a backup's cluster. ready hears whether the server is at
// an address that no server of the backup had. The backup must have its secrets.
func (n *Node) Restore(ctx context.Context, backup cluster.Backup, force bool, ready func(s localapi.Status, moved bool)) error {
	machine, err := n.machine()
	if err != nil {
		return err
	}
	if _, err := machine.Joined(cluster.Token{Authority: pki.PinOf(backup.Secrets.Authority.Cert.PublicKey)}); err != nil {
		return errors.New("this machine belongs to another cluster than the backup's; run `twill reset` first")
	}
	if seat, err := n.disk().Seat(); err == nil {
		if !force {
			return errors.New("this machine is a server; --force replaces its store with the backup, and ends its ties to the other servers")
		}
		machine.Address = seat.Address
	}
	if n.runsInForeground(ctx) {
		return errors.New("twill is running on this machine; stop it first")
	}
	if err := n.stopServer(); err != nil {
		return err
	}
	if n.disk().Running() {
		return server.ErrRunning
	}
	known := slices.ContainsFunc(backup.Members(), func(m cluster.Member) bool {
		return m.Address == machine.Address && m.Removed.IsZero()
	})
	if err := machine.Found(backup, 0); err != nil {
		return err
	}
	return n.start(ctx, true, func(status localapi.Status) error {
		ready(status, !known)
		return nil
	})
}
