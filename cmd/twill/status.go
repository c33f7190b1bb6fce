package main

import (
	"context"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"twill/internal/layout"
	"twill/internal/localapi"
)

func askDaemon[T any](cmd *cobra.Command, paths layout.Paths, path string) (T, error) {
	ctx, cancel := context.WithTimeout(cmd.Context(), 30*time.Second)
	defer cancel()
	return localapi.Get[T](ctx, paths.Socket(), path)
}

func newStatusCommand() *cobra.Command {
	var paths layout.Paths
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show how this node is",
		Long:  "Show how this node is. The exit status is 1 unless it is ready for pods.",
		Args:  cobra.NoArgs,
	}
	addRunDirFlag(cmd.Flags(), &paths)
	output := addOutputFlag(cmd.Flags())
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		status, err := askDaemon[localapi.Status](cmd, paths, localapi.PathStatus)
		switch {
		case err != nil:
		case output.format == formatJSON:
			err = printJSON(cmd.OutOrStdout(), status)
		default:
			err = printStatus(cmd.OutOrStdout(), status)
		}
		if err == nil && !status.Ready {
			return exitStatus(statusFailure)
		}
		return err
	}
	return cmd
}

func printStatus(w io.Writer, s localapi.Status) error {
	state := "not ready"
	if s.Ready {
		state = "ready"
	}
	rows := [][]string{{"Node", s.Node + ", " + state}}
	if s.Backend != "" {
		rows = append(rows, []string{"Subnets", joined(s.Subnets)}, []string{"Backend", fmt.Sprintf("%s, MTU %d", s.Backend, s.MTU)})
		for _, u := range s.Uplinks {
			text := fmt.Sprintf("%s on %s", u.Address, u.Interface)
			if u.PublicIP != u.Address {
				text += ", reached at " + u.PublicIP.String()
			}
			rows = append(rows, []string{"Uplink", text})
		}
		rows = append(rows, []string{"Peers", fmt.Sprint(s.Peers)}, []string{"Pods", fmt.Sprint(s.Pods)},
			[]string{"Services", fmt.Sprintf("%d, engine %s", s.Services, s.Engine)})
	}
	if s.DNS != nil {
		rows = append(rows, []string{"DNS", joined(s.DNS.Servers) + ", for " + s.DNS.Search[0]})
	}
	for _, p := range s.Problems {
		label := "Warning"
		if p.Blocking {
			label = "Problem"
		}
		for line := range strings.SplitSeq(p.Message, "\n") {
			rows = append(rows, []string{label, line})
		}
	}
	return printTable(w, rows)
}
