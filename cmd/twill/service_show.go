package main

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"twill/internal/servicefile"
	"twill/internal/store"
	"twill/svc"
	"twill/svc/etcd"
)

const formatYAML outputFormat = "yaml"

func newServiceListCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "list", Short: "List the services", Args: cobra.NoArgs}
	output := addOutputFlag(cmd.Flags(), formatYAML)
	return withStore(cmd, func(cmd *cobra.Command, _ []string, s *store.Store) error {
		all, err := etcd.New(s).List(cmd.Context())
		switch out := cmd.OutOrStdout(); {
		case err != nil:
		case output.format == formatJSON:
			err = printJSON(out, all.Put)
		case output.format == formatYAML:
			err = printYAML(out, all.Put...)
		default:
			err = printServices(out, all.Put)
		}
		for _, id := range slices.Sorted(maps.Keys(all.Invalid)) {
			cmd.PrintErrf("twill: service %q cannot be read: %s\n", id, printable(all.Invalid[id].Error()))
			err = cmp.Or(err, error(exitStatus(statusFailure)))
		}
		return err
	})
}

func newServiceShowCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "show NAME", Short: "Show a service; -o yaml gives a file for `twill apply`", Args: cobra.ExactArgs(1)}
	output := addOutputFlag(cmd.Flags(), formatYAML)
	return withStore(cmd, func(cmd *cobra.Command, args []string, s *store.Store) error {
		switch service, err := etcd.New(s).Get(cmd.Context(), svc.ID(args[0])); {
		case err != nil:
			return err
		case output.format == formatJSON:
			return printJSON(cmd.OutOrStdout(), service)
		case output.format == formatYAML:
			return printYAML(cmd.OutOrStdout(), service)
		default:
			return printService(cmd.OutOrStdout(), service)
		}
	})
}

func printYAML(w io.Writer, services ...svc.Service) error {
	for i, s := range services {
		document, err := servicefile.Marshal(s)
		if err != nil {
			return err
		}
		if i > 0 {
			document = append([]byte("---\n"), document...)
		}
		if _, err := w.Write(document); err != nil {
			return err
		}
	}
	return nil
}

func printServices(w io.Writer, services []svc.Service) error {
	rows := [][]string{{"NAME", "CLUSTER-IP", "PORTS", "READY"}}
	for _, s := range services {
		ready := 0
		for _, e := range s.Endpoints {
			if e.State == svc.Ready {
				ready++
			}
		}
		rows = append(rows, []string{string(s.ID()), joined(s.ClusterIPs), portsCell(s.Ports), fmt.Sprintf("%d/%d", ready, len(s.Endpoints))})
	}
	return printTable(w, rows)
}

func printService(w io.Writer, s svc.Service) error {
	var rows [][]string
	add := func(set bool, label, text string) {
		if set {
			rows = append(rows, []string{label, text})
		}
	}
	add(true, "Name", string(s.ID()))
	add(true, "Cluster IP", joined(s.ClusterIPs))
	add(len(s.ExternalIPs) > 0, "External IP", joined(s.ExternalIPs))
	add(len(s.LoadBalancerIPs) > 0, "Load balancer", joined(s.LoadBalancerIPs))
	add(len(s.SourceRanges) > 0, "Source ranges", joined(s.SourceRanges))
	for _, p := range s.Ports {
		add(true, "Port", portText(p))
	}
	add(s.HealthCheckNodePort != 0, "Health check", fmt.Sprint("node port ", s.HealthCheckNodePort))
	add(s.InternalPolicy != svc.Cluster, "Internal policy", s.InternalPolicy.String())
	add(s.ExternalPolicy != svc.Cluster, "External policy", s.ExternalPolicy.String())
	add(s.AffinitySeconds > 0, "Affinity", (time.Duration(s.AffinitySeconds) * time.Second).String())
	add(s.Scheduler != svc.DefaultScheduler, "Scheduler", s.Scheduler.String())
	add(s.Prefer != svc.Anywhere, "Prefer", s.Prefer.String())
	add(len(s.Endpoints) == 0, "Endpoint", "none, so connections are refused")
	for _, e := range s.Endpoints {
		add(true, "Endpoint", fmt.Sprintf("%s, weight %d, %s", e.Addr, cmp.Or(e.Weight, 1), e.State))
	}
	return printTable(w, rows)
}
