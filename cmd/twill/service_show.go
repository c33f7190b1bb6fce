package main

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"twill/internal/layout"
	"twill/internal/localapi"
	"twill/internal/servicefile"
	"twill/internal/store"
	"twill/svc"
	"twill/svc/etcd"
)

const formatYAML outputFormat = "yaml"

// A shownService is a stored service with the endpoints that it has at the moment.
type shownService struct {
	svc.Service
	Current []svc.Endpoint `json:"currentEndpoints"`
}

// withCurrent adds what selectors have picked and checks have found: as the node's daemon knows it,
// or else as the nodes have published it.
func withCurrent(cmd *cobra.Command, s *store.Store, services ...svc.Service) ([]shownService, error) {
	var (
		local      map[svc.ID][]svc.Endpoint
		selections []etcd.Selection
		err        error
	)
	if slices.ContainsFunc(services, func(s svc.Service) bool { return s.Varies() }) {
		if !namesStore(cmd) {
			local, _ = askDaemon[map[svc.ID][]svc.Endpoint](cmd, layout.Paths{RunDir: cmd.Flag("run-dir").Value.String()}, localapi.PathEndpoints)
		}
		selections, err = etcd.New(s).Selections(cmd.Context())
	}
	published := map[svc.ID][]svc.Endpoint{}
	for _, selection := range selections {
		published[selection.Service] = append(published[selection.Service], selection.Endpoints...)
	}
	shown := make([]shownService, len(services))
	for i, service := range services {
		current, known := local[service.ID()]
		if !known {
			current = slices.Concat(service.Endpoints, published[service.ID()])
		}
		shown[i] = shownService{service, append([]svc.Endpoint{}, current...)}
	}
	return shown, err
}

func newServiceListCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "list", Short: "List the services", Args: cobra.NoArgs}
	output := addOutputFlag(cmd.Flags(), formatYAML)
	return withStore(cmd, func(cmd *cobra.Command, _ []string, s *store.Store) error {
		all, err := etcd.New(s).List(cmd.Context())
		if err != nil {
			return err
		}
		shown, err := withCurrent(cmd, s, all.Put...)
		switch out := cmd.OutOrStdout(); {
		case err != nil:
		case output.format == formatJSON:
			err = printJSON(out, shown)
		case output.format == formatYAML:
			err = printYAML(out, all.Put...)
		default:
			err = printServices(out, shown)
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
		service, err := etcd.New(s).Get(cmd.Context(), svc.ID(args[0]))
		if err != nil {
			return err
		}
		switch shown, err := withCurrent(cmd, s, service); {
		case err != nil:
			return err
		case output.format == formatJSON:
			return printJSON(cmd.OutOrStdout(), shown[0])
		case output.format == formatYAML:
			return printYAML(cmd.OutOrStdout(), service)
		default:
			return printService(cmd.OutOrStdout(), shown[0])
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

func printServices(w io.Writer, services []shownService) error {
	rows := [][]string{{"NAME", "CLUSTER-IP", "PORTS", "READY"}}
	for _, s := range services {
		ready := 0
		for _, e := range s.Current {
			if e.State == svc.Ready {
				ready++
			}
		}
		rows = append(rows, []string{string(s.ID()), joined(s.ClusterIPs), portsCell(s.Ports), fmt.Sprintf("%d/%d", ready, len(s.Current))})
	}
	return printTable(w, rows)
}

func printService(w io.Writer, s shownService) error {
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
	add(len(s.Selector) > 0, "Selector", pairsCell(s.Selector))
	if c := s.Check; c != nil {
		add(true, "Check", fmt.Sprintf("%s, every %s", c, c.Interval()))
	}
	add(len(s.Current) == 0, "Endpoint", "none, so connections are refused")
	for _, e := range s.Current {
		what := fmt.Sprint("weight ", cmp.Or(e.Weight, 1))
		if e.Pod != "" {
			what = e.Pod + " on " + e.Node
		}
		add(true, "Endpoint", strings.TrimSuffix(fmt.Sprintf("%s, %s, %s: %s", e.Addr, what, e.State, e.Failure), ": "))
	}
	return printTable(w, rows)
}
