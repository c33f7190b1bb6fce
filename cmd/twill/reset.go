package main

import (
	"errors"
	"os"

	"github.com/spf13/cobra"

	"twill/daemon"
	"twill/internal/control/kubeapi"
	"twill/internal/node/layout"
	"twill/internal/node/state"
	"twill/internal/provision/setup"
)

func newResetCommand() *cobra.Command {
	var o daemon.ResetOptions
	api := daemon.DefaultConfig().Kubernetes.API
	cmd := &cobra.Command{
		Use:   "reset",
		Short: "Remove everything that twill made on this node",
		Long: "Leave the cluster, and remove twill's devices, routes, rules, files and state. It stops twill's systemd units; a daemon\n" +
			"that was started otherwise must be stopped first. Only an etcd password must be given again.",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			paused := false
			if o.Paths.StateDir == layout.Default().StateDir {
				o.StopDaemon = func() error {
					paused = setup.DaemonUnit.Active()
					return setup.DaemonUnit.Stop()
				}
				o.Retire = func() error {
					paused = false
					return errors.Join(setup.DaemonUnit.Remove(), setup.ServerUnit.Remove())
				}
			}
			saved := state.Peek(o.Paths)
			kept, err := daemon.Reset(cmd.Context(), o)
			if paused {
				err = errors.Join(err, setup.DaemonUnit.Resume())
			}
			if len(kept.Blocks) > 0 {
				cmd.PrintErrf("The store could not be reached, so %s stays reserved until `twill node remove %s`.\n", joined(kept.Subnets()), printable(kept.Node))
			}
			if err != nil {
				return err
			}
			if saved.Kubernetes && saved.Served() {
				removeCondition(cmd, api, saved.Lease.Node)
			}
			err = setup.RemoveConfig(setup.ConfigPath(o.Paths.StateDir))
			_ = os.Remove(o.Paths.StateDir) // Unless it holds something of the operator's.
			cmd.PrintErrln("Twill is removed from this node.")
			return err
		},
	}
	cmd.Flags().BoolVar(&o.Force, "force", false, "go on although pods are running, the store cannot be reached, or this is the last server")
	addPathFlags(cmd.Flags(), &o.Paths)
	addStoreFlags(cmd.Flags(), &o.Store)
	addKubeAPIFlags(cmd.Flags(), &api)
	return cmd
}

// removeCondition does not fail a reset, which must also work on a machine whose cluster is gone.
func removeCondition(cmd *cobra.Command, settings kubeapi.Settings, node string) {
	api, err := kubeapi.Open(settings)
	if err == nil {
		err = api.RemoveCondition(cmd.Context(), node)
	}
	if err != nil {
		cmd.PrintErrf("The Node may still say %s: %s. To remove that, run:\n  kubectl patch node %s --subresource status -p '%s'\n",
			kubeapi.UpReason, printable(err.Error()), printable(node), kubeapi.RemoveConditionPatch)
	}
}
