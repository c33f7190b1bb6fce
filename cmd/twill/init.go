package main

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"twill/daemon"
	"twill/internal/control/cluster"
	"twill/internal/control/server"
	"twill/internal/control/store"
	"twill/internal/node/localapi"
	"twill/internal/provision/setup"
	"twill/subnet"
	leases "twill/subnet/etcd"
)

type initFlags struct {
	*bringUp
	network         networkEdit
	certificateLife time.Duration
}

func newInitCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "init",
		Short: "Start a cluster, with this machine as its first server",
		Long: "Start a cluster, with this machine as its first server and node, and print the command that adds others.\n" +
			"With --etcd-endpoints it uses that etcd instead, and is run on every node. Running it again is harmless.",
		Example: "  sudo twill init\n  sudo twill init --etcd-endpoints https://192.0.2.254:2379 --etcd-cafile /etc/ssl/etcd-ca.pem",
		Args:    cobra.NoArgs,
	}
	f := &initFlags{bringUp: addBringUpFlags(cmd)}
	f.network.addFlags(cmd.Flags())
	cmd.Flags().Lookup("etcd-endpoints").Hidden = false
	cmd.Flags().DurationVar(&f.certificateLife, "certificate-ttl", 365*24*time.Hour, "life of the nodes' certificates, which are renewed after a third of it")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		backend, err := subnet.ParseBackendType(cmp.Or(f.network.backend, string(subnet.VXLAN)))
		if err != nil {
			return usagef("--backend: %w", err)
		}
		if f.certificateLife < 10*time.Second {
			return usagef("--certificate-ttl must be at least 10s")
		}
		if err := setup.CheckMachine(backend); err != nil {
			return err
		}
		if err := f.prepare(); err != nil {
			return err
		}
		if f.external() {
			return f.useEtcd(cmd)
		}
		return f.found(cmd)
	}
	return cmd
}

// newNetwork returns the config of a cluster that has none yet.
func (f *initFlags) newNetwork(own netip.Addr) ([]byte, error) {
	ranges, err := setup.ChooseRanges(setup.Ranges{Pods: f.network.networks, Services: f.network.services}, own)
	if err != nil {
		return nil, err
	}
	edit := f.network
	edit.networks, edit.services = ranges.Pods, ranges.Services
	text, err := edit.apply([]byte(newNetworkConfig))
	if err != nil {
		return nil, err
	}
	config, err := subnet.ParseConfig(text)
	if err != nil {
		return nil, usagef("the network config: %w", err)
	}
	if !slices.Equal(config.ServiceNetworks(), slices.SortedFunc(slices.Values(ranges.Services), netip.Prefix.Compare)) {
		return nil, usagef("--service-network has a family that --network lacks")
	}
	return text, f.Fits(config)
}

// checkUnchanged refuses flags that ask for another network than the cluster has.
func (f *initFlags) checkUnchanged(text []byte) error {
	have, err := subnet.ParseConfig(text)
	if err != nil {
		return nil //nolint:nilerr // There is nothing to compare with yet, or the daemon will say what is wrong.
	}
	if text, err = f.network.apply(text); err != nil {
		return err
	}
	want, err := subnet.ParseConfig(text)
	if err != nil || !slices.Equal(have.Ranges, want.Ranges) || have.Backend != want.Backend || have.Domain != want.Domain {
		return fmt.Errorf("the cluster exists, with pods in %s on %s; leave the network's flags out, and change it with `twill network set`",
			joined(have.Networks()), have.Backend.Type)
	}
	return nil
}

func (f *initFlags) found(cmd *cobra.Command) error {
	founded, err := setup.Machine{StateDir: f.Paths.StateDir}.Founded()
	switch {
	case err != nil:
	case founded:
		err = f.checkUnchanged(daemon.SavedNetwork(f.Paths))
	default:
		err = f.foundAnew(cmd)
	}
	if err != nil {
		return err
	}
	// A command that runs the node at each boot must not leave a new token in its log each time.
	restarts := f.foreground && !server.In(f.Paths.StateDir).Running()
	return f.start(cmd, false, func(status localapi.Status) error {
		printReady(cmd, status)
		credential, err := cluster.LoadCredential(f.Paths.StateDir)
		if err != nil {
			return err
		}
		s, err := store.Open(credential.Store())
		if err != nil {
			return err
		}
		defer s.Close()
		roster := cluster.Roster{Store: s}
		if earlier, err := roster.Grants(cmd.Context()); restarts && (len(earlier) > 0 || err != nil) {
			cmd.PrintErrln("To add a machine, see `twill token create`.")
			return nil
		}
		token, _, err := credential.NewToken(cmd.Context(), roster, cluster.Worker, cluster.DefaultTokenLife)
		if err != nil {
			return err
		}
		cmd.PrintErrln("To add a machine within a day, run this on it:")
		_, err = fmt.Fprintln(cmd.OutOrStdout(), "  sudo twill join", token.Text())
		cmd.PrintErrln("Three servers survive the loss of one; see `twill token create --role server`.")
		return err
	})
}

func (f *initFlags) foundAnew(cmd *cobra.Command) error {
	if len(daemon.SavedNetwork(f.Paths)) > 0 {
		return errors.New("this machine is a node of a cluster on another etcd; give its --etcd-endpoints, or run `twill reset` first")
	}
	machine, err := f.machine()
	if err != nil {
		return err
	}
	text, err := f.newNetwork(machine.Address)
	if err != nil {
		return err
	}
	content := cluster.NewBackup(text)
	if err := machine.Found(content, f.certificateLife); err != nil {
		return err
	}
	config, _ := content.Network() // newNetwork has checked it.
	cmd.PrintErrf("Started a cluster at %s, with pods in %s and services in %s.\n", machine.Address, joined(config.Networks()), joined(config.ServiceNetworks()))
	return nil
}

// useEtcd writes a network config unless the store has one.
func (f *initFlags) useEtcd(cmd *cobra.Command) error {
	if _, err := cluster.LoadCredential(f.Paths.StateDir); !errors.Is(err, cluster.ErrNotJoined) {
		return errors.New("this machine belongs to a cluster on twill's own servers; run `twill reset` first")
	}
	s, err := store.Open(f.Store)
	if err != nil {
		return usageError{err}
	}
	defer s.Close()
	registry := leases.New(s)
	switch text, err := registry.Config(cmd.Context()); {
	case errors.Is(err, store.ErrNoConfig):
		own, _ := f.Address() // Without one, Fits says what is missing.
		if text, err = f.newNetwork(cmp.Or(own, netip.IPv4Unspecified())); err == nil {
			err = registry.CreateConfig(cmd.Context(), text)
		}
		if err != nil {
			return err
		}
	case err == nil:
		if err := f.checkUnchanged(text); err != nil {
			return err
		}
	case len(daemon.SavedNetwork(f.Paths)) == 0:
		return err
	}
	return f.start(cmd, false, func(status localapi.Status) error {
		printReady(cmd, status)
		cmd.PrintErrln("To add a machine, run `twill init` on it with the same --etcd-* flags.")
		return nil
	})
}
