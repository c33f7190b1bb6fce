package main

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"twill/daemon"
	"twill/internal/control/kubeapi"
	"twill/internal/node/statefile"
	"twill/internal/provision/migrate"
)

type migrateFlags struct {
	daemon.BackOptions
	check, back bool
	helm        bool
	api         kubeapi.Settings
	proxyConfig string
}

func newMigrateCommand() *cobra.Command {
	var f migrateFlags
	cmd := &cobra.Command{
		Use:   "migrate --check | --back",
		Short: "Plan a takeover from flannel and kube-proxy, or hand a node back",
		Long: "With --check, say what a takeover would change and what stands in its way, and print its steps. That changes nothing.\n" +
			"It looks at the cluster if there is a kubeconfig, and at this machine if flannel has run on it.\n\n" +
			"With --back, leave this node as flannel and kube-proxy need it, with its pods running. Stop the daemon first.",
		Args: cobra.NoArgs,
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.BoolVar(&f.check, "check", false, "plan a takeover")
	addKubeAPIFlags(flags, &f.api)
	flags.Lookup("kubeconfig-file").Usage = "kubeconfig `file`; by default the one that kubectl uses"
	flags.StringVar(&f.proxyConfig, "kube-proxy-config", "", "`file` of kube-proxy's config, if that is not in its ConfigMap")
	flags.BoolVar(&f.helm, "helm", false, "print steps that install the Helm chart, and not the plain manifests")
	output := addOutputFlag(flags)
	flags.BoolVar(&f.back, "back", false, "hand this node back")
	flags.DurationVar(&f.Wait, "wait", 0, "keep twill's rules at work for up to this long, until flannel and kube-proxy have installed theirs")
	flags.BoolVar(&f.Force, "force", false, "go on although host ports cannot be given to portmap")
	addPathFlags(flags, &f.Paths)
	cmd.MarkFlagsOneRequired("check", "back")
	cmd.MarkFlagsMutuallyExclusive("check", "back")
	cmd.MarkFlagsMutuallyExclusive("helm", "back")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if f.back {
			f.Waiting = func(why string) { cmd.PrintErrln("Waiting:", printable(why)) }
			err := daemon.HandBack(cmd.Context(), f.BackOptions)
			if err == nil {
				cmd.PrintErrln("This node is flannel's and kube-proxy's again.")
			}
			return err
		}
		report, err := f.report(cmd)
		if err == nil && output.format == formatJSON {
			err = printJSON(cmd.OutOrStdout(), report)
		} else if err == nil {
			err = printReport(cmd.OutOrStdout(), report)
		}
		if err == nil && len(report.Blockers) > 0 {
			return exitStatus(statusFailure)
		}
		return err
	}
	return cmd
}

func (f *migrateFlags) report(cmd *cobra.Command) (*migrate.Report, error) {
	report := migrate.NewReport()
	report.Helm = f.helm
	home, _ := os.UserHomeDir() // Without one there is no kubeconfig in it.
	for _, path := range append(filepath.SplitList(os.Getenv("KUBECONFIG")), filepath.Join(home, ".kube/config")) {
		if f.api.Kubeconfig == "" && statefile.Exists(path) {
			f.api.Kubeconfig = path
		}
	}
	onNode := migrate.IsNode(f.Paths)
	if !onNode && f.api.Kubeconfig == "" && f.proxyConfig == "" {
		return nil, errors.New("flannel has not run on this machine, and there is no kubeconfig; run this on a node, or give --kubeconfig-file")
	}
	if f.proxyConfig != "" {
		text, err := readConfigFile(cmd, f.proxyConfig)
		if err == nil {
			err = report.ReadProxyConfig(text)
		}
		if err != nil {
			return nil, err
		}
	}
	if onNode {
		if err := report.CheckNode(f.Paths); err != nil {
			return nil, err
		}
	}
	if f.api.Kubeconfig == "" {
		if onNode {
			report.WithoutCluster()
		}
		return report, nil
	}
	api, err := kubeapi.Open(f.api)
	if err != nil {
		return nil, err
	}
	return report, report.CheckCluster(cmd.Context(), api)
}

func printReport(w io.Writer, r *migrate.Report) error {
	var b page
	switch r.Stage {
	case migrate.UnderWay:
		b.WriteString("The takeover is under way. Only the steps that remain are listed.\n")
	case migrate.AllMoved:
		b.WriteString("Twill runs on every node, and the old programs are still installed.\n")
	case migrate.Finished:
		b.WriteString("The takeover is finished: twill runs on every node.\n")
	case migrate.NotStarted:
	}
	if len(r.Blockers) == 0 && r.Stage != migrate.Finished {
		b.WriteString("Nothing stands in the way.\n")
	}
	for _, section := range []struct {
		title string
		items []string
	}{{"In the way", r.Blockers}, {"What changes", r.Changes}, {"Be aware", r.Warnings}} {
		if len(section.items) > 0 {
			fmt.Fprintf(&b, "\n%s\n", section.title)
		}
		for _, item := range section.items {
			b.say("- ", item)
		}
	}
	if len(r.Settings) > 0 {
		b.WriteString("\nSettings, for twill.yaml in twill's ConfigMap or the chart's settings\n")
	}
	for _, flag := range slices.Sorted(maps.Keys(r.Settings)) {
		fmt.Fprintf(&b, "  %s: %s\n", flag, strconv.Quote(r.Settings[flag]))
	}
	if len(r.Steps) > 0 {
		b.WriteString("\nSteps\n")
	}
	for i, step := range r.Steps {
		b.say(fmt.Sprint(i+1, ". "), step.Text)
		for _, command := range step.Commands {
			fmt.Fprintf(&b, "     %s\n", printable(command))
		}
	}
	_, err := io.WriteString(w, strings.TrimPrefix(b.String(), "\n"))
	return err
}

// newIdleCommand serves the manifests of one-time jobs. A DaemonSet's pod must keep running, and the
// image has no other program.
func newIdleCommand() *cobra.Command {
	return &cobra.Command{
		Use: "idle", Short: "Do nothing until stopped", Hidden: true, Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			<-cmd.Context().Done()
			return nil
		},
	}
}
