package main

import (
	"github.com/spf13/cobra"

	"twill/internal/control/kubeapi"
	"twill/internal/linux/kernel"
)

// newFindServerCommand is the manifest's init container. It alone sees the node's files, so that the daemon never
// has the kubelet's key.
func newFindServerCommand() *cobra.Command {
	var root, out, given string
	cmd := &cobra.Command{
		Use:    "find-api-server",
		Short:  "Copy the API server's address from the kubelet's kubeconfig",
		Hidden: true,
		Args:   cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			paths := kubeapi.KubeletConfigs(kernel.CommandLines("kubelet"))
			if given != "" {
				paths = append([]string{given}, paths...)
			}
			server, from, err := kubeapi.FindServer(root, paths)
			if err != nil {
				// The daemon has other places to look, and names the setting if those fail too.
				cmd.PrintErrln("No kubeconfig names the API server. If twill cannot reach it, give the setting kube-api-url.")
				cmd.PrintErrln(err)
				return nil
			}
			cmd.PrintErrf("The API server is at %s, as %s says.\n", printable(server), printable(from))
			return kubeapi.WriteServer(out, server)
		},
	}
	cmd.Flags().StringVar(&root, "root", "/", "`folder` below which the node's files are")
	cmd.Flags().StringVar(&out, "out", "", "kubeconfig `file` to write")
	cmd.Flags().StringVar(&given, "kubelet-config", "", "the node's `file` to try first")
	cmd.MarkFlagsOneRequired("out")
	return cmd
}
