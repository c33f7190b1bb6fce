package main

import (
	"errors"
	"log/slog"

	"github.com/spf13/cobra"

	"twill/internal/control/server"
	"twill/internal/linux/watchdog"
	"twill/internal/node/layout"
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
			if errors.Is(err, server.ErrRemoved) || errors.Is(err, server.ErrFenced) || errors.Is(err, server.ErrNoSeat) {
				return usageError{err}
			}
			return err
		},
	}
	addStateDirFlag(cmd.Flags(), &paths)
	return cmd
}
