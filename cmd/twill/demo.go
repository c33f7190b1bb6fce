package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"twill/daemon"
	"twill/internal/lab"
	"twill/internal/lab/demo"
	"twill/internal/node/layout"
	"twill/internal/node/statefile"
	"twill/subnet"
)

func newDemoCommand() *cobra.Command {
	var o demo.Options
	o.Backend = subnet.VXLAN
	engine := daemon.DefaultConfig().Routing.Engine
	cmd := &cobra.Command{
		Use:   "demo",
		Short: "Run a three-node cluster in namespaces on this machine",
		Long:  "Run a three-node cluster in namespaces on this machine, and follow requests through it. Nothing is left behind.",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if o.Engine = string(engine); o.Engine == "off" {
				return usagef("--services: the demo needs an engine")
			}
			return runDemo(cmd, o)
		},
	}
	cmd.Flags().Var(valueOf(&o.Backend, "type", subnet.ParseBackendType), "backend", "vxlan, host-gw, udp, wireguard or ipip")
	cmd.Flags().Var(textValue(&engine, "engine"), "services", "auto, ipvs, nftables or userspace")
	cmd.Flags().BoolVar(&o.Keep, "keep", false, "open a shell in the running cluster")
	return cmd
}

func runDemo(cmd *cobra.Command, o demo.Options) error {
	program, err := os.Executable()
	if err != nil {
		return err
	}
	if o.Bin = filepath.Dir(program); !statefile.Exists(filepath.Join(o.Bin, layout.CNIPlugin)) {
		return fmt.Errorf("%s must be beside twill, in %s; `make build` makes both", layout.CNIPlugin, o.Bin)
	}
	asRoot := fmt.Sprintf("run: sudo %s %s", program, strings.Join(os.Args[1:], " "))
	if os.Geteuid() != 0 && o.Engine == "ipvs" {
		return errors.New("IPVS needs root; " + asRoot)
	}
	if tun, err := os.OpenFile("/dev/net/tun", os.O_RDWR, 0); err == nil {
		_ = tun.Close()
	} else if o.Backend == subnet.UDP && os.Geteuid() != 0 {
		return fmt.Errorf("the udp backend needs a TUN device: %w; %s", err, asRoot)
	}
	switch inside, status, err := lab.Sandbox(); {
	case errors.Is(err, lab.ErrNoNamespaces):
		return fmt.Errorf("%w; %s", lab.ErrNoNamespaces, asRoot)
	case err != nil:
		return err
	case !inside:
		return exitStatus(status)
	}
	err = demo.Run(cmd.Context(), cmd.OutOrStdout(), o)
	if cmd.Context().Err() != nil && !o.Keep {
		const interrupted = 130
		return exitStatus(interrupted)
	}
	return err
}
