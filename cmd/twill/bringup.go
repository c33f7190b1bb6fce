package main

import (
	"cmp"
	"log/slog"
	"net/netip"
	"strconv"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"twill/internal/node/localapi"
	"twill/internal/node/statefile"
	"twill/internal/provision/bringup"
	"twill/internal/provision/setup"
	"twill/subnet"
)

// bringUp is what init, join and restore share: the daemon's flags, which are kept in its config file.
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

// node returns the machine as the command line describes it.
func (b *bringUp) node(cmd *cobra.Command) *bringup.Node {
	b.Log = slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), nil))
	return &bringup.Node{Config: b.Config, Flags: b.given, ConfigFile: b.file, Foreground: b.foreground, Progress: progress{cmd}}
}

// startableNode adds the config that the machine already has, and refuses what could not run a backend.
func (b *bringUp) startableNode(cmd *cobra.Command, backend subnet.BackendType) (*bringup.Node, error) {
	if err := setup.CheckMachine(backend); err != nil {
		return nil, err
	}
	given := b.given
	delete(given, "config")
	b.given = map[string][]string{} // What the file sets is there already.
	path := cmp.Or(b.file, setup.ConfigPath(b.Paths.StateDir))
	b.file = ""
	if statefile.Exists(path) {
		b.file = path
	}
	if err := b.complete(b.flags); err != nil {
		return nil, usageError{err}
	}
	given["ip-masq"] = []string{strconv.FormatBool(b.Masquerade)} // The daemon's own default is another.
	for name, path := range b.absolutePaths() {
		if given[name] != nil {
			given[name] = []string{*path}
		}
	}
	b.given, b.file = given, path
	n := b.node(cmd)
	return n, n.CheckStart(b.absolutePaths())
}

// progress prints how a machine is coming up.
type progress struct{ *cobra.Command }

func (p progress) Founded(server netip.Addr, network subnet.Config) {
	p.PrintErrf("Started a cluster at %s, with pods in %s and services in %s.\n",
		server, joined(network.Networks()), joined(network.ServiceNetworks()))
}

func (p progress) TokenUnused(why error) {
	p.PrintErrf("Going on with the credential that this machine has. The token was not used: %s\n", printable(why.Error()))
}

func (p progress) Waiting(why string) { p.PrintErrln("Waiting:", printable(why)) }

func (p progress) Voting(servers int) {
	p.PrintErrf("The cluster has %d servers, and survives the loss of %d.\n", servers, (servers-1)/2)
	if servers%2 == 0 {
		p.PrintErrln("Add one more: an even number is no safer than the odd one below it.")
	}
}

func printReady(cmd *cobra.Command, status localapi.Status) {
	cmd.PrintErrf("Node %s is ready. Its pods get addresses from %s.\n", printable(status.Node), joined(status.Subnets))
}
