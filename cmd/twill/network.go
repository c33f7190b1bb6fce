package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"twill/internal/control/store"
	"twill/internal/ipmath"
	"twill/subnet"
	leases "twill/subnet/etcd"
	services "twill/svc/etcd"
)

// maxConfig is far above any real network config.
const maxConfig = 64 << 10

// newNetworkConfig is what flags are applied to where there is no config.
const newNetworkConfig = `{"Backend":{"Type":"vxlan"}}`

func newNetworkCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "network", Short: "Write and show the network config that all nodes share"}
	cmd.AddCommand(newNetworkSetCommand(), newNetworkShowCommand())
	return cmd
}

// networkEdit is the flags of `network set`.
type networkEdit struct {
	file               string
	networks, services []netip.Prefix
	backend, domain    string
	mtu                uint16
	fastPath           *bool
	force              bool
}

func (e *networkEdit) addFlags(flags *pflag.FlagSet) {
	flags.Var(listOf(&e.networks, "cidrs", parsePrefix), "network", "the pod network: a range of either family, or one of each")
	flags.Var(listOf(&e.services, "cidrs", parsePrefix), "service-network", "the range of cluster IPs, likewise")
	flags.StringVar(&e.backend, "backend", "", "`type` of backend: vxlan (a new network's default), host-gw, udp, wireguard or ipip")
	flags.Uint16Var(&e.mtu, "mtu", 0, "`size` of the largest packet between nodes, where the path is narrower than the uplink")
	flags.BoolFunc("fast-path", "on vxlan, take established flows past the bridge and netfilter; --fast-path=false ends that", func(text string) error {
		on, err := strconv.ParseBool(text)
		e.fastPath = &on
		return err
	})
	flags.StringVar(&e.domain, "cluster-domain", "", "`domain` of the services' names; by default cluster.local")
}

func (e *networkEdit) editsBackend() bool { return e.backend != "" || e.mtu != 0 || e.fastPath != nil }

func newNetworkSetCommand() *cobra.Command {
	var e networkEdit
	cmd := &cobra.Command{
		Use:   "set [JSON]",
		Short: "Write the network config",
		Long: "Write the network config: whole, in flannel's JSON, or the parts that flags give.\n" +
			"Running daemons follow it at once.",
		Example: "  twill network set --network 10.244.0.0/16 --service-network 10.96.0.0/16\n" +
			`  twill network set '{"Network":"10.244.0.0/16","Backend":{"Type":"vxlan","DirectRouting":true}}'`,
		Args: cobra.MaximumNArgs(1),
	}
	flags := cmd.Flags()
	flags.StringVarP(&e.file, "file", "f", "", "read the JSON from this `file`; - is standard input")
	e.addFlags(flags)
	flags.BoolVar(&e.force, "force", false, "write a config that existing nodes or services do not fit")
	return withStore(cmd, func(cmd *cobra.Command, args []string, s *store.Store) error {
		text, err := e.text(cmd, args, s)
		if err != nil {
			return err
		}
		config, err := subnet.ParseConfig(text)
		if err != nil {
			return fmt.Errorf("the network config: %w", err)
		}
		if err := checkServicesFit(cmd, s, config); err != nil && !e.force {
			return err
		}
		if err := leases.New(s).SetConfig(cmd.Context(), text, e.force); err != nil {
			return err
		}
		return printNetwork(cmd.OutOrStdout(), config)
	})
}

// text returns the config to write: the one given, or the store's, with what the flags change.
func (e *networkEdit) text(cmd *cobra.Command, args []string, s *store.Store) (text []byte, err error) {
	edits := len(e.networks)+len(e.services) > 0 || e.domain != "" || e.editsBackend()
	switch {
	case len(args) > 0 && e.file != "":
		return nil, usagef("give the JSON or --file, not both")
	case len(args) > 0:
		text = []byte(args[0])
	case e.file != "":
		text, err = readConfigFile(cmd, e.file)
	case !edits:
		return nil, usagef("give the JSON, --file, or flags such as --network 10.244.0.0/16")
	default:
		if text, err = leases.New(s).Config(cmd.Context()); errors.Is(err, store.ErrNoConfig) {
			text, err = []byte(newNetworkConfig), nil
		}
	}
	if err != nil || !edits {
		return text, err
	}
	return e.apply(text)
}

func readConfigFile(cmd *cobra.Command, path string) ([]byte, error) {
	input, err := openInput(cmd, path)
	if err != nil {
		return nil, err
	}
	defer input.Close()
	text, err := io.ReadAll(io.LimitReader(input, maxConfig+1))
	if len(text) > maxConfig {
		return nil, fmt.Errorf("%s is larger than the limit of %d KiB", path, maxConfig>>10)
	}
	// flanneld would refuse a byte order mark.
	return bytes.TrimSpace(bytes.TrimPrefix(text, []byte("\ufeff"))), err
}

// openInput opens a file that a flag names.
func openInput(cmd *cobra.Command, path string) (io.ReadCloser, error) {
	if path == "-" {
		return io.NopCloser(cmd.InOrStdin()), nil
	}
	return os.Open(path)
}

// An object is a JSON object whose unknown fields are kept, and whose names match in any case.
type object map[string]json.RawMessage

func (o object) take(name string) (value json.RawMessage) {
	for _, key := range slices.Sorted(maps.Keys(o)) {
		if strings.EqualFold(key, name) {
			value = o[key]
			delete(o, key)
		}
	}
	return value
}

func put[T any](o object, name string, value T) {
	o.take(name)
	o[name], _ = json.Marshal(value) // Strings, ranges and objects always can be.
}

func (e *networkEdit) apply(text []byte) ([]byte, error) {
	var config object
	if err := json.Unmarshal(text, &config); err != nil || config == nil {
		return nil, errors.New("the config to change is not a JSON object; give a whole one instead")
	}
	// What a flag gives replaces the ranges of both families.
	for field, ranges := range map[string][]netip.Prefix{"Network": e.networks, "ServiceNetwork": e.services} {
		if len(ranges) > 2 || len(ranges) == 2 && ranges[0].Addr().Is4() == ranges[1].Addr().Is4() {
			return nil, usagef("%s: give at most one range of each family", field)
		}
		if len(ranges) > 0 {
			config.take(field)
			config.take("IPv6" + field)
		}
		for _, p := range ranges {
			put(config, map[bool]string{false: "IPv6"}[p.Addr().Is4()]+field, p)
		}
	}
	if len(e.networks) > 0 {
		put(config, "EnableIPv4", config["Network"] != nil)
		put(config, "EnableIPv6", config["IPv6Network"] != nil)
	}
	if e.domain != "" {
		put(config, "ClusterDomain", e.domain)
	}
	if e.editsBackend() {
		var backend object
		if json.Unmarshal(config.take("Backend"), &backend) != nil || backend == nil {
			backend = object{"Type": []byte(`"udp"`)} // That is what a config without one means.
		}
		if e.backend != "" {
			put(backend, "Type", e.backend)
		}
		if e.mtu != 0 {
			put(backend, "MTU", e.mtu)
		}
		if e.fastPath != nil {
			put(backend, "FastPath", *e.fastPath)
		}
		var kind string
		if put(config, "Backend", backend); e.fastPath != nil && *e.fastPath && json.Unmarshal(backend.take("Type"), &kind) == nil && !strings.EqualFold(kind, string(subnet.VXLAN)) {
			return nil, usagef("--fast-path is for vxlan, and the backend is %q", kind)
		}
	}
	return json.Marshal(config)
}

func checkServicesFit(cmd *cobra.Command, s *store.Store, config subnet.Config) error {
	all, err := services.New(s).List(cmd.Context())
	if errors.Is(err, store.ErrNoConfig) {
		return nil
	}
	for _, service := range all.Put {
		for _, addr := range service.ClusterIPs {
			if !ipmath.Within(config.ServiceNetworks(), addr) {
				return fmt.Errorf("service %q has the address %s, which the new config has no place for; delete it first, or pass --force", service.ID(), addr)
			}
		}
	}
	return err
}

func newNetworkShowCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "show", Short: "Show the network config and the nodes' subnets", Args: cobra.NoArgs}
	output := addOutputFlag(cmd.Flags())
	return withStore(cmd, func(cmd *cobra.Command, _ []string, s *store.Store) error {
		registry, out := leases.New(s), cmd.OutOrStdout()
		text, err := registry.Config(cmd.Context())
		if err != nil {
			return err
		}
		if output.format == formatJSON && json.Valid(text) {
			return printJSON(out, json.RawMessage(text))
		}
		config, err := subnet.ParseConfig(text)
		if err != nil {
			return fmt.Errorf("the stored network config is invalid: %w; correct it with `twill network set`", err)
		}
		held, _, err := registry.Census(cmd.Context())
		if err = cmp.Or(err, printNetwork(out, config)); err != nil || len(held) == 0 {
			return err
		}
		rows := [][]string{{}, {"NODE", "ADDRESS", "SUBNETS"}}
		for _, l := range held {
			rows = append(rows, []string{cmp.Or(l.Node, "(flannel)"), l.Blocks[0].PublicIP.String(), joined(l.Subnets())})
		}
		return printTable(out, rows)
	})
}

func printNetwork(w io.Writer, c subnet.Config) error {
	var rows [][]string
	for _, r := range c.Ranges {
		rows = append(rows, []string{"Pods", fmt.Sprintf("%s, in subnets from %s to %s", r.Network, r.First, r.Last)})
	}
	backend := string(c.Backend.Type)
	first, last := c.Backend.PortOf(c.Ranges[0].Family()), c.Backend.PortOf(c.Ranges[len(c.Ranges)-1].Family())
	if first != last {
		backend += fmt.Sprintf(", UDP ports %d and %d", first, last)
	} else if first != 0 {
		backend += fmt.Sprintf(", UDP port %d", first)
	}
	if c.Backend.FastPath {
		backend += ", fast path"
	}
	if c.Backend.DirectRouting {
		backend += ", direct routing"
	}
	return printTable(w, append(rows, []string{"Services", joined(c.ServiceNetworks())}, []string{"Domain", c.Domain}, []string{"Backend", backend}))
}
