package main

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"twill/internal/control/cluster"
	"twill/internal/control/pki"
	"twill/internal/control/server"
	"twill/internal/control/store"
	"twill/internal/node/localapi"
	"twill/internal/node/statefile"
	"twill/internal/provision/setup"
	"twill/subnet"
	leases "twill/subnet/etcd"
)

// maxBackup is above the largest database that etcd holds by default.
const maxBackup = 4 << 30

func newBackupCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "backup FILE",
		Short: "Save the cluster's nodes, services and keys",
		Long: "Save the cluster's state to a file, or with - to standard output. On twill's own servers it is run on one of them,\n" +
			"works without a quorum, and holds the certificate authority's key: keep it as safe as a server.",
		Args: cobra.ExactArgs(1),
	}
	return withStore(cmd, func(cmd *cobra.Command, args []string, s *store.Store) error {
		var secrets *cluster.Secrets
		if s.Own {
			seat, err := server.In(stateDir(cmd)).Seat()
			if errors.Is(err, server.ErrNoSeat) {
				return errors.New("a backup holds the authority's key, which only servers have; run this on one")
			} else if err != nil {
				return err
			}
			secrets = &seat.Secrets
			s.SetEndpoints(cluster.StoreURLs([]netip.Addr{seat.Address}))
		}
		backup, err := cluster.TakeBackup(cmd.Context(), s, s.Own)
		if err != nil {
			return err
		}
		backup.Secrets = secrets
		text, err := cluster.BackupFormat.Encode(backup)
		switch {
		case err != nil:
		case args[0] == "-":
			_, err = cmd.OutOrStdout().Write(text)
		default:
			_, err = statefile.Write(args[0], text, 0o600)
		}
		if nodes, services := backup.Counts(); err == nil {
			cmd.PrintErrf("Saved %d nodes and %d services.\n", nodes, services)
		}
		return err
	})
}

type restoreFlags struct {
	*bringUp
	force bool
}

func newRestoreCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "restore FILE",
		Short: "Bring a cluster back from a backup",
		Long: "Bring a cluster back from a backup, with this machine as its only server. The servers that it had become workers,\n" +
			"and must not be running. With --etcd-endpoints it fills that etcd instead, and starts nothing.",
		Args: cobra.ExactArgs(1),
	}
	f := &restoreFlags{bringUp: addBringUpFlags(cmd)}
	cmd.Flags().BoolVar(&f.force, "force", false, "replace the cluster that this machine, or that etcd, now holds")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		backup, network, err := readBackup(cmd, args[0])
		if err != nil {
			return err
		}
		nodes, services := backup.Counts()
		restored := fmt.Sprintf("Restored %d nodes and %d services, as of %s.", nodes, services, backup.Taken.Format(time.RFC3339))
		if f.external() {
			if err = f.intoEtcd(cmd, backup); err == nil {
				cmd.PrintErrln(restored)
			}
			return err
		}
		if backup.Secrets == nil {
			return errors.New("the backup is of a cluster on your own etcd; name the one to fill with --etcd-endpoints")
		}
		moved, err := f.ontoMachine(cmd, backup, network)
		if err != nil {
			return err
		}
		return f.start(cmd, true, func(status localapi.Status) error {
			cmd.PrintErrln(restored)
			if printReady(cmd, status); moved {
				cmd.PrintErrln("The other nodes do not know this address. Run `twill token create` here, and `twill join` on each; they keep their subnets.")
			}
			return nil
		})
	}
	return cmd
}

func readBackup(cmd *cobra.Command, path string) (backup cluster.Backup, network subnet.Config, err error) {
	input, err := openInput(cmd, path)
	if err != nil {
		return backup, network, err
	}
	defer input.Close()
	text, err := io.ReadAll(io.LimitReader(input, maxBackup))
	if err == nil {
		backup, err = cluster.BackupFormat.Decode(text)
	}
	if err == nil {
		network, err = backup.Network()
	}
	if err != nil {
		return backup, network, fmt.Errorf("%s is not a whole file from `twill backup`: %w", path, err)
	}
	return backup, network, nil
}

func (f *restoreFlags) intoEtcd(cmd *cobra.Command, backup cluster.Backup) error {
	s, err := store.Open(f.Store)
	if err != nil {
		return usageError{err}
	}
	defer s.Close()
	if _, err := leases.New(s).Config(cmd.Context()); err == nil && !f.force {
		return errors.New("that etcd holds a cluster; replace it with --force")
	} else if err != nil && !errors.Is(err, store.ErrNoConfig) {
		return err
	}
	return backup.Restore(cmd.Context(), s)
}

// ontoMachine reports whether the server is at an address that no server of the backup had.
func (f *restoreFlags) ontoMachine(cmd *cobra.Command, backup cluster.Backup, network subnet.Config) (moved bool, err error) {
	if err := setup.CheckMachine(network.Backend.Type); err != nil {
		return false, err
	}
	if err := f.prepare(); err != nil {
		return false, err
	}
	machine, err := f.machine()
	if err != nil {
		return false, err
	}
	if _, err := machine.Joined(cluster.Token{Authority: pki.PinOf(backup.Secrets.Authority.Cert.PublicKey)}); err != nil {
		return false, errors.New("this machine belongs to another cluster than the backup's; run `twill reset` first")
	}
	if seat, err := server.In(f.Paths.StateDir).Seat(); err == nil && !f.force {
		return false, errors.New("this machine is a server; --force replaces its store with the backup, and ends its ties to the other servers")
	} else if err == nil {
		machine.Address = seat.Address
	}
	if _, err := askDaemon[localapi.Status](cmd, f.Paths, localapi.PathStatus); f.foreground && err == nil {
		return false, errors.New("twill is running on this machine; stop it first")
	}
	if err := f.stopServer(); err != nil {
		return false, err
	}
	if server.In(f.Paths.StateDir).Running() {
		return false, server.ErrRunning
	}
	known := slices.ContainsFunc(backup.Members(), func(m cluster.Member) bool { return m.Address == machine.Address && m.Removed.IsZero() })
	return !known, machine.Found(backup, 0)
}
