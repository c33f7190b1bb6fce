package main

import "github.com/spf13/cobra"

func newRoot() *cobra.Command {
	root := &cobra.Command{
		Use:   "twill",
		Short: "A flat network for containers across machines, with service routing",
		Long: "Twill gives containers a flat network across machines and routes their service addresses.\n\n" +
			"Every flag can also be set in the environment: --state-dir as TWILL_STATE_DIR.",
		SilenceErrors: true,
		SilenceUsage:  true,
		PersistentPreRunE: func(cmd *cobra.Command, _ []string) error {
			return flagsFromEnvironment(cmd.Flags(), "TWILL_")
		},
	}
	root.AddCommand(newDaemonCommand(), newStatusCommand(), newNetworkCommand(), newServiceCommand(), newApplyCommand(),
		newRunCommand(), newResetCommand(), newDemoCommand(), newVersionCommand())
	return root
}
