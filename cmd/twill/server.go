package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"twill/internal/control/cluster"
	"twill/internal/control/server"
	"twill/internal/linux/watchdog"
	"twill/internal/node/layout"
	"twill/internal/provision/setup"
)

func newServerCommand() *cobra.Command {
	var paths layout.Paths
	cmd := &cobra.Command{
		Use:   "server",
		Short: "Run this machine's copy of the store",
		Long:  "Run this machine's copy of the store, and the port at which others join. `twill init` and `twill join --server` start it.",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			err := server.Run(cmd.Context(), server.Config{
				Disk: server.In(paths.StateDir), Log: slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), nil)),
				Started: watchdog.Systemd.Ready, Supervisor: watchdog.Systemd,
			})
			if errors.Is(err, server.ErrRemoved) || errors.Is(err, server.ErrNoSeat) {
				return usageError{err}
			}
			return err
		},
	}
	addStateDirFlag(cmd.Flags(), &paths)
	return cmd
}

// stopServer ends the machine's server, unless that is the operator's to do.
func (b *bringUp) stopServer() error {
	if b.foreground {
		return nil
	}
	return setup.ServerUnit.Remove()
}

// awaitVote returns once a new server has caught up. The daemon saves the servers that vote.
func awaitVote(cmd *cobra.Command, stateDir string, addr netip.Addr) error {
	ctx, cancel := context.WithTimeout(cmd.Context(), readyPatience)
	defer cancel()
	for ; ctx.Err() == nil; time.Sleep(100 * time.Millisecond) {
		credential, err := cluster.LoadCredential(stateDir)
		if err != nil {
			return err
		}
		if n := len(credential.Servers); slices.Contains(credential.Servers, addr) {
			if cmd.PrintErrf("The cluster has %d servers, and survives the loss of %d.\n", n, (n-1)/2); n%2 == 0 {
				cmd.PrintErrln("Add one more: an even number is no safer than the odd one below it.")
			}
			return nil
		}
	}
	return fmt.Errorf("this server has not caught up with the others; open TCP port %d between the servers, and run the same command again", cluster.PeerPort)
}
