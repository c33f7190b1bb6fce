package main

import (
	"cmp"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"twill/internal/provision/bringup"
	"twill/internal/provision/setup"
	"twill/subnet"
)

func newInitCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "init",
		Short: "Start a cluster, with this machine as its first server",
		Long: "Start a cluster, with this machine as its first server and node, and print the command that adds others.\n" +
			"With --etcd-endpoints it uses that etcd instead, and is run on every node. Running it again is harmless.",
		Example: "  sudo twill init\n  sudo twill init --etcd-endpoints https://192.0.2.254:2379 --etcd-cafile /etc/ssl/etcd-ca.pem",
		Args:    cobra.NoArgs,
	}
	var (
		network         setup.NetworkEdit
		certificateLife time.Duration
	)
	f := addBringUpFlags(cmd)
	addNetworkFlags(cmd.Flags(), &network)
	cmd.Flags().Lookup("etcd-endpoints").Hidden = false
	cmd.Flags().DurationVar(&certificateLife, "certificate-ttl", 365*24*time.Hour, "life of the nodes' certificates, which are renewed after a third of it")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		backend, err := subnet.ParseBackendType(cmp.Or(network.Backend, string(subnet.VXLAN)))
		if err != nil {
			return usagef("--backend: %w", err)
		}
		if certificateLife < 10*time.Second {
			return usagef("--certificate-ttl must be at least 10s")
		}
		n, err := f.startableNode(cmd, backend)
		if err != nil {
			return err
		}
		return n.Init(cmd.Context(), network, certificateLife, func(founding bringup.Founding) error {
			err := printFounding(cmd, founding)
			if network.PodAccess == nil {
				cmd.PrintErrln("Unless you route other hosts to pods, keep them out with `twill network set --pod-access cluster`.")
			}
			return err
		})
	}
	return cmd
}

func printFounding(cmd *cobra.Command, f bringup.Founding) (err error) {
	printReady(cmd, f.Status)
	switch {
	case f.External:
		cmd.PrintErrln("To add a machine, run `twill init` on it with the same --etcd-* flags.")
	case f.Token == "":
		cmd.PrintErrln("To add a machine, see `twill token create`.")
	default:
		cmd.PrintErrln("To add a machine within a day, run this on it:")
		_, err = fmt.Fprintln(cmd.OutOrStdout(), "  sudo twill join", f.Token)
		cmd.PrintErrln("Three servers survive the loss of one; see `twill token create --role server`.")
	}
	return err
}
