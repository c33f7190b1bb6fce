package main

import (
	"github.com/spf13/cobra"

	"twill/daemon"
)

func newResetCommand() *cobra.Command {
	var o daemon.ResetOptions
	cmd := &cobra.Command{
		Use:   "reset",
		Short: "Remove everything that twill made on this node",
		Long: "Give this node's subnet back, and remove twill's devices, routes, rules, files and state. Stop the daemon first.\n" +
			"The store is reached as the daemon last reached it; only a password must be given again.",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			kept, err := daemon.Reset(cmd.Context(), o)
			if len(kept.Blocks) > 0 {
				cmd.PrintErrf("The store could not be reached, so %s stays reserved for node id %s.\n", joined(kept.Subnets()), kept.ID)
			}
			if err == nil {
				cmd.PrintErrln("Twill is removed from this node.")
			}
			return err
		},
	}
	cmd.Flags().BoolVar(&o.Force, "force", false, "go on although pods are running, or the store cannot be reached")
	addPathFlags(cmd.Flags(), &o.Paths)
	addStoreFlags(cmd.Flags(), &o.Store)
	return cmd
}
