package main

import (
	"time"

	"github.com/spf13/cobra"

	"twill/internal/node/layout"
	"twill/internal/node/localapi"
)

func newPauseCommand() *cobra.Command {
	var paths layout.Paths
	cmd := &cobra.Command{
		Use:   "pause",
		Short: "Hold this node's repairs while you work on it",
		Long: "Keep the daemon from putting right what you change in the kernel or in its files. It still follows the\n" +
			"cluster where it can. When the time is over, or the daemon restarts, it repairs everything.",
		Example: "  twill pause --for 30m\n  twill pause --for 0    # resume now",
		Args:    cobra.NoArgs,
	}
	length := cmd.Flags().Duration("for", 30*time.Minute, "how long, up to 24h; 0 ends a pause")
	addRunDirFlag(cmd.Flags(), &paths)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if *length < 0 || *length > localapi.LongestPause {
			return usagef("--for must be from 0 to 24h")
		}
		if _, err := askDaemon[struct{}](cmd, paths, localapi.PathPause+length.String()); err != nil {
			return err
		}
		if *length == 0 {
			cmd.PrintErrln("Repairs go on.")
		} else {
			cmd.PrintErrf("Repairs are paused for %s. To resume sooner: twill pause --for 0\n", *length)
		}
		return nil
	}
	return cmd
}
