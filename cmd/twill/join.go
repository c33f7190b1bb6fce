package main

import (
	"errors"
	"io"
	"os"

	"github.com/spf13/cobra"

	"twill/internal/control/cluster"
	"twill/internal/node/localapi"
)

func newJoinCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "join TOKEN",
		Short: "Add this machine to a cluster",
		Long: "Add this machine to the cluster that made a token. To keep the token out of the process list, give - and\n" +
			"write it to standard input, or set TWILL_TOKEN. Running it again is harmless, and tells a node where the servers are.",
		Args: cobra.MaximumNArgs(1),
	}
	var server, admin bool
	f := addBringUpFlags(cmd)
	cmd.Flags().BoolVar(&server, "server", false, "also hold a copy of the store; needs a server's token")
	cmd.Flags().BoolVar(&admin, "admin", false, "only get a credential for commands, and run no node; needs an admin's token")
	cmd.MarkFlagsMutuallyExclusive("server", "admin")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		token, err := readToken(cmd, args)
		if err != nil {
			return usageError{err}
		}
		if admin {
			if err := f.node(cmd).JoinAsAdmin(cmd.Context(), token); err != nil {
				return err
			}
			cmd.PrintErrf("Commands that use the state folder %s can now manage the cluster.\n", printable(f.Paths.StateDir))
			return nil
		}
		n, err := f.startableNode(cmd, "")
		if err != nil {
			return err
		}
		role := cluster.Worker
		if server {
			role = cluster.Server
		}
		return n.Join(cmd.Context(), token, role, func(status localapi.Status) { printReady(cmd, status) })
	}
	return cmd
}

func readToken(cmd *cobra.Command, args []string) (cluster.Token, error) {
	text := os.Getenv("TWILL_TOKEN")
	if len(args) > 0 {
		text = args[0]
	}
	switch text {
	case "":
		return cluster.Token{}, errors.New("give a token; `twill token create` on a server makes one")
	case "-":
		input, err := io.ReadAll(io.LimitReader(cmd.InOrStdin(), maxConfig))
		if err != nil {
			return cluster.Token{}, err
		}
		text = string(input)
	}
	return cluster.ParseToken(text)
}
