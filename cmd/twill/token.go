package main

import (
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"twill/internal/control/cluster"
	"twill/internal/control/store"
)

func newTokenCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "token", Short: "Manage the tokens that let machines join", Aliases: []string{"tokens"}}
	cmd.AddCommand(newTokenCreateCommand(), newTokenListCommand(), newTokenRevokeCommand())
	return cmd
}

// withRoster serves commands that need twill's own servers.
func withRoster(cmd *cobra.Command, run func(cmd *cobra.Command, args []string, r cluster.Roster) error) *cobra.Command {
	return withStore(cmd, func(cmd *cobra.Command, args []string, s *store.Store) error {
		if !s.Own {
			return errors.New("tokens are for a cluster on twill's own servers, and this machine is not in one; " +
				"run `twill init` or `twill join` first or, on your own etcd, add a node with `twill init --etcd-endpoints`")
		}
		return run(cmd, args, cluster.Roster{Store: s})
	})
}

func newTokenCreateCommand() *cobra.Command {
	var (
		role cluster.Role
		life time.Duration
	)
	cmd := &cobra.Command{Use: "create", Short: "Make a token, and print it this once", Args: cobra.NoArgs}
	cmd.Flags().Var(textValue(&role, "role"), "role", "worker, server or admin")
	cmd.Flags().DurationVar(&life, "ttl", cluster.DefaultTokenLife, "how long machines can join with it")
	output := addOutputFlag(cmd.Flags())
	return withRoster(cmd, func(cmd *cobra.Command, _ []string, r cluster.Roster) error {
		if life <= 0 {
			return usagef("--ttl must be more than 0s: every token expires")
		}
		credential, err := ownCredential(cmd)
		if err != nil {
			return err
		}
		token, grant, err := credential.NewToken(cmd.Context(), r, role, life)
		if err != nil {
			return err
		}
		if output.format == formatJSON {
			return printJSON(cmd.OutOrStdout(), shownToken{grant, token.Text()})
		}
		flag := map[cluster.Role]string{cluster.Admin: " --admin", cluster.Server: " --server"}[role]
		cmd.PrintErrf("Until %s, a machine can join with: sudo twill join%s TOKEN\n", grant.Expires.Format(time.RFC3339), flag)
		_, err = fmt.Fprintln(cmd.OutOrStdout(), token.Text())
		return err
	})
}

func newTokenListCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "list", Short: "List the tokens, without their secrets", Args: cobra.NoArgs}
	output := addOutputFlag(cmd.Flags())
	return withRoster(cmd, func(cmd *cobra.Command, _ []string, r cluster.Roster) error {
		grants, err := r.Grants(cmd.Context())
		if err != nil {
			return err
		}
		rows := [][]string{{"ID", "ROLE", "EXPIRES", "STATE"}}
		for _, g := range grants {
			state := "valid"
			if g.Revoked {
				state = "revoked"
			} else if time.Now().After(g.Expires) {
				state = "expired"
			}
			rows = append(rows, []string{g.ID, g.Role.String(), g.Expires.Format(time.RFC3339), state})
		}
		return printAs(cmd, output, grants, rows)
	})
}

func newTokenRevokeCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "revoke ID|TOKEN", Short: "End a token; machines that joined with it stay", Args: cobra.ExactArgs(1)}
	return withRoster(cmd, func(cmd *cobra.Command, args []string, r cluster.Roster) error {
		id := args[0]
		if token, err := cluster.ParseToken(id); err == nil {
			id = token.ID
		}
		if err := r.Revoke(cmd.Context(), id); err != nil {
			return err
		}
		return printTable(cmd.OutOrStdout(), [][]string{{id, "revoked"}})
	})
}

// A shownToken is a new one, whose text is never shown again.
type shownToken struct {
	cluster.Grant
	Token string `json:"token"`
}
