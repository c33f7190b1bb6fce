package main

import (
	"context"
	"errors"
	"io"
	"os"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"twill/daemon"
	"twill/internal/control/cluster"
	"twill/internal/control/server"
	"twill/internal/node/localapi"
	"twill/internal/provision/setup"
)

type joinFlags struct {
	*bringUp
	server, admin bool
}

func newJoinCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "join TOKEN",
		Short: "Add this machine to a cluster",
		Long: "Add this machine to the cluster that made a token. To keep the token out of the process list, give - and\n" +
			"write it to standard input, or set TWILL_TOKEN. Running it again is harmless, and tells a node where the servers are.",
		Args: cobra.MaximumNArgs(1),
	}
	f := &joinFlags{bringUp: addBringUpFlags(cmd)}
	cmd.Flags().BoolVar(&f.server, "server", false, "also hold a copy of the store; needs a server's token")
	cmd.Flags().BoolVar(&f.admin, "admin", false, "only get a credential for commands, and run no node; needs an admin's token")
	cmd.MarkFlagsMutuallyExclusive("server", "admin")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		token, err := readToken(cmd, args)
		if err != nil {
			return usageError{err}
		}
		if f.admin {
			return f.joinAsAdmin(cmd, token)
		}
		return f.joinAsNode(cmd, token)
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

func (f *joinFlags) joinAsAdmin(cmd *cobra.Command, token cluster.Token) error {
	machine := setup.Machine{StateDir: f.Paths.StateDir, Name: f.NodeName}
	if _, err := machine.Joined(token); err != nil {
		return err
	}
	if err := machine.Join(cmd.Context(), token, cluster.Admin); err != nil {
		return err
	}
	cmd.PrintErrf("Commands that use the state folder %s can now manage the cluster.\n", printable(f.Paths.StateDir))
	return nil
}

func (f *joinFlags) joinAsNode(cmd *cobra.Command, token cluster.Token) error {
	if err := setup.CheckMachine(""); err != nil {
		return err
	}
	if err := f.prepare(); err != nil {
		return err
	}
	role := map[bool]cluster.Role{false: cluster.Worker, true: cluster.Server}[f.server]
	machine, err := f.machine(token.Servers...)
	if err != nil && f.server {
		return err
	}
	before, err := machine.Joined(token)
	if err != nil {
		return err
	}
	if f.external() || before == nil && len(daemon.SavedNetwork(f.Paths)) > 0 && !f.hadOwnServers() {
		return errors.New("this machine is set up for another etcd; leave out --etcd-endpoints, or run `twill reset` first")
	}
	disk := server.In(f.Paths.StateDir)
	seatBefore, _ := disk.Seat() // Without one it is the zero value.
	if err := f.enrol(cmd, machine, token, role, before); err != nil {
		return err
	}
	after, err := cluster.LoadCredential(f.Paths.StateDir)
	if err != nil {
		return err
	}
	seat, _ := disk.Seat()
	moved := before != nil && (!slices.Equal(before.Servers, after.Servers) || before.Member().Role != after.Member().Role || seat.ID != seatBefore.ID)
	if after.Member().Role != cluster.Server && seat.ID != "" {
		// A restore has made a worker of this server.
		if err := errors.Join(f.stopServer(), disk.Erase()); err != nil {
			return err
		}
	}
	if _, err := askDaemon[localapi.Status](cmd, f.Paths, localapi.PathStatus); err == nil && moved && f.foreground {
		return errors.New("the machine has joined, but twill still runs here as it was; stop it, and run this command again")
	}
	return f.start(cmd, moved, func(status localapi.Status) error {
		if f.server {
			if err := awaitVote(cmd, f.Paths.StateDir, seat.Address); err != nil {
				return err
			}
		}
		printReady(cmd, status)
		return nil
	})
}

// enrol lets a member that runs this command at each boot come up after its token has ended, and
// while the servers are away. They may have no quorum without it.
func (f *joinFlags) enrol(cmd *cobra.Command, m setup.Machine, token cluster.Token, role cluster.Role, before *cluster.Credential) error {
	if before == nil || before.Member().Role < role || !f.foreground {
		return m.Join(cmd.Context(), token, role)
	}
	ctx, cancel := context.WithTimeout(cmd.Context(), 10*time.Second)
	defer cancel()
	if err := m.Join(ctx, token, role); err != nil {
		cmd.PrintErrf("Going on with the credential that this machine has. The token was not used: %s\n", printable(err.Error()))
	}
	return nil
}

// hadOwnServers reports whether the machine's credential is only damaged.
func (f *joinFlags) hadOwnServers() bool {
	_, err := cluster.LoadCredential(f.Paths.StateDir)
	return !errors.Is(err, cluster.ErrNotJoined)
}
