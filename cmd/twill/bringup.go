package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"strconv"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/sync/errgroup"

	"twill/daemon"
	"twill/internal/control/server"
	"twill/internal/node/layout"
	"twill/internal/node/localapi"
	"twill/internal/node/statefile"
	"twill/internal/provision/setup"
	"twill/internal/reconcile/wake"
)

// readyPatience is how long a machine that was just set up may take to serve pods.
const readyPatience = 2 * time.Minute

// bringUp is what init, join and restore share: the daemon's flags, which are kept in its config
// file, and starting what the machine must run.
type bringUp struct {
	*daemonFlags
	foreground bool
	// given holds the text of each of the daemon's flags that was set for this command.
	given map[string][]string
	flags *pflag.FlagSet
}

// recorded is a flag that notes what it is given.
type recorded struct {
	pflag.Value
	note func(string)
}

func (r recorded) Set(text string) error {
	r.note(text)
	return r.Value.Set(text)
}

func addBringUpFlags(cmd *cobra.Command) *bringUp {
	b := &bringUp{daemonFlags: newDaemonFlags(), given: map[string][]string{}, flags: pflag.NewFlagSet("daemon", pflag.ContinueOnError)}
	b.Masquerade = true
	b.addNodeFlags(b.flags)
	b.addServiceFlags(b.flags)
	b.flags.VisitAll(func(f *pflag.Flag) {
		f.Hidden = f.Name != "node-name" && f.Name != "iface" && f.Name != "public-ip"
		f.Value = recorded{f.Value, func(text string) { b.given[f.Name] = append(b.given[f.Name], text) }}
	})
	cmd.Flags().SortFlags = false
	cmd.Flags().BoolVar(&b.foreground, "foreground", false, "run the node in this process, and install no systemd unit")
	cmd.Flags().AddFlagSet(b.flags)
	cmd.Long += "\n\nIt also takes every flag of `twill daemon`, and keeps those given in the daemon's config file."
	return b
}

// prepare reads the config that the machine already has, and refuses what could not be started.
func (b *bringUp) prepare() error {
	delete(b.given, "config")
	given := b.given
	b.given = map[string][]string{} // What the file sets is there already.
	path := cmp.Or(b.file, setup.ConfigPath(b.Paths.StateDir))
	if b.file = ""; statefile.Exists(path) {
		b.file = path
	}
	if err := b.complete(b.flags); err != nil {
		return usageError{err}
	}
	given["ip-masq"] = []string{strconv.FormatBool(b.Masquerade)} // The daemon's own default is another.
	for name, path := range b.absolutePaths() {
		if given[name] != nil {
			given[name] = []string{*path}
		}
	}
	b.given, b.file = given, path
	if err := b.Check(); err != nil {
		return usageError{err}
	}
	if b.foreground {
		return nil
	}
	if usual := layout.Default().StateDir; b.Paths.StateDir != usual || b.file != setup.ConfigPath(usual) {
		return usagef("the systemd units use the usual --state-dir and --config; leave those out, or pass --foreground")
	}
	for name, path := range b.absolutePaths() {
		if err := setup.CheckVisible(*path); err != nil {
			return usagef("--%s: %w", name, err)
		}
	}
	return setup.CheckUnits()
}

// external reports whether the machine is to use the operator's own etcd.
func (b *bringUp) external() bool { return !b.UsesDefaultStore() || b.given["etcd-endpoints"] != nil }

// machine chooses a server's address as the daemon chooses its uplink, toward other servers if there are any.
func (b *bringUp) machine(toward ...netip.Addr) (setup.Machine, error) {
	addr, err := b.Address(toward...)
	return setup.Machine{StateDir: b.Paths.StateDir, Name: b.NodeName, Address: addr}, err
}

// start runs the machine's parts, and calls then once it serves pods. With afresh, parts that run
// are restarted. In the foreground it returns only when the context ends.
func (b *bringUp) start(cmd *cobra.Command, afresh bool, then func(localapi.Status) error) error {
	changed, err := setup.WriteConfig(b.file, b.given)
	if err != nil {
		return err
	}
	disk := server.In(b.Paths.StateDir)
	_, err = disk.Seat()
	seated := err == nil
	announce := func(ctx context.Context) error {
		status, err := awaitReady(ctx, cmd, b.Paths)
		if err != nil {
			return err
		}
		return then(status)
	}
	if b.foreground {
		if _, err := askDaemon[localapi.Status](cmd, b.Paths, localapi.PathStatus); err == nil {
			return announce(cmd.Context())
		}
		return b.runHere(cmd, seated, announce)
	}
	if seated {
		if err := setup.ServerUnit.Start(afresh); err != nil {
			return err
		}
	}
	if changed || afresh {
		// The old daemon must not be taken for the new one.
		if err := setup.DaemonUnit.Stop(); err != nil {
			return err
		}
	}
	if err := setup.DaemonUnit.Start(false); err != nil {
		return err
	}
	return announce(cmd.Context())
}

func (b *bringUp) runHere(cmd *cobra.Command, seated bool, announce func(context.Context) error) error {
	b.Log = slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), nil))
	d, err := daemon.New(b.Config)
	if err != nil {
		return err
	}
	g, ctx := errgroup.WithContext(cmd.Context())
	if seated {
		started := wake.New()
		g.Go(func() error {
			err := server.Run(ctx, server.Config{Disk: server.In(b.Paths.StateDir), Log: b.Log, Started: started.Raise})
			if errors.Is(err, server.ErrRemoved) {
				b.Log.Warn("the server has stopped", "error", err)
				return nil
			}
			return err
		})
		// The daemon does without a server, but would report it as missing.
		select {
		case <-started:
		case <-ctx.Done():
		case <-time.After(3 * time.Second):
		}
	}
	g.Go(func() error { return d.Run(ctx) })
	// The node goes on trying, as it would under systemd.
	if err := announce(ctx); err != nil && ctx.Err() == nil {
		b.Log.Warn("the node is not ready", "error", err)
	}
	return g.Wait()
}

// awaitReady tells what the node is waiting for, once that has lasted a while.
func awaitReady(ctx context.Context, cmd *cobra.Command, paths layout.Paths) (localapi.Status, error) {
	const quietFor = 5 * time.Second
	start, told := time.Now(), ""
	for {
		status, err := askDaemon[localapi.Status](cmd, paths, localapi.PathStatus)
		if err == nil && status.Ready {
			return status, nil
		}
		if err == nil && len(status.Problems) > 0 {
			err = errors.New(status.Problems[0].Message)
		}
		if why := fmt.Sprint(err); err != nil && why != told && time.Since(start) > quietFor {
			told = why
			cmd.PrintErrln("Waiting:", printable(why))
		}
		if time.Since(start) > readyPatience {
			return status, fmt.Errorf("the node is set up but not ready: %w\nIt keeps trying; see `twill status`, and `journalctl -u 'twill*'`", err)
		}
		select {
		case <-ctx.Done():
			return status, errors.New("interrupted; the same command can be run again")
		case <-time.After(50 * time.Millisecond):
		}
	}
}

func printReady(cmd *cobra.Command, status localapi.Status) {
	cmd.PrintErrf("Node %s is ready. Its pods get addresses from %s.\n", printable(status.Node), joined(status.Subnets))
}
