package main

import (
	"errors"

	"github.com/spf13/cobra"

	"twill/internal/control/store"
	policies "twill/internal/policy/etcd"
	"twill/internal/servicefile"
	"twill/svc/etcd"
)

func newApplyCommand() *cobra.Command {
	var files []string
	cmd := &cobra.Command{
		Use:   "apply [-f] FILE...",
		Short: "Create or replace the services and network policies in a file",
		Long: "Create or replace what a file of YAML or JSON holds: services in twill's own form, or Kubernetes Services with\n" +
			"their EndpointSlices, NetworkPolicies, ClusterNetworkPolicies and Namespaces. Other kinds are skipped.\n" +
			"Nothing is written unless all of it is valid. An interrupted apply can be run again.",
		Args: cobra.ArbitraryArgs,
	}
	cmd.Flags().StringArrayVarP(&files, "file", "f", nil, "`file` to read, or - for standard input; may be repeated")
	dryRun := addDryRunFlag(cmd)
	return withStore(cmd, func(cmd *cobra.Command, args []string, s *store.Store) error {
		set, err := interruptible(cmd.Context(), func() (*servicefile.Set, error) {
			return readServiceFiles(cmd, append(files, args...))
		})
		if err != nil {
			return err
		}
		if len(set.Policies)+len(set.Namespaces) == 0 {
			return applyServices(cmd, s, set, *dryRun)
		}
		change, err := planPolicies(cmd.Context(), s, policies.Objects{Policies: set.Policies, Namespaces: set.Namespaces})
		if err != nil {
			return err
		}
		end, err := change.prepare(cmd)
		if err != nil {
			return err
		}
		defer end()
		// The services come first, since the store may still refuse one.
		if len(set.Drafts) > 0 {
			if err := applyServices(cmd, s, set, *dryRun); err != nil {
				return err
			}
		}
		if *dryRun {
			return change.preview(cmd, &outputFlag{format: formatText})
		}
		if err := change.store.Write(cmd.Context(), change.plan); err != nil {
			return err
		}
		return printTable(cmd.OutOrStdout(), change.rows(""))
	})
}

func applyServices(cmd *cobra.Command, s *store.Store, set *servicefile.Set, dryRun bool) error {
	if dryRun {
		var rows [][]string
		for _, draft := range set.Drafts {
			rows = append(rows, []string{string(draft.Service.ID()), "well formed, and not compared with the store (dry run)"})
		}
		return printTable(cmd.OutOrStdout(), rows)
	}
	results, err := guardedCatalog(cmd.Context(), s).Apply(cmd.Context(), set.Drafts)
	if refused, ok := errors.AsType[*etcd.DraftError](err); ok {
		return set.Locate(refused.Index, refused.Err)
	} else if err != nil {
		return err
	}
	warnOfResults(cmd, s, results...)
	return printResults(cmd, nil, results...)
}

func readServiceFiles(cmd *cobra.Command, files []string) (*servicefile.Set, error) {
	if len(files) == 0 {
		return nil, usagef("name a file, or - for standard input")
	}
	set := new(servicefile.Set)
	for _, name := range files {
		input, err := openInput(cmd, name)
		if err != nil {
			return nil, err
		}
		if name == "-" {
			name = "standard input"
		}
		if err := errors.Join(set.Read(name, input), input.Close()); err != nil {
			return nil, err
		}
	}
	err := set.Finish()
	for _, note := range set.Notes {
		warnf(cmd, "%s", note)
	}
	return set, err
}
