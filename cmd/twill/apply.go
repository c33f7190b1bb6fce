package main

import (
	"errors"

	"github.com/spf13/cobra"

	"twill/internal/control/store"
	"twill/internal/servicefile"
	"twill/svc/etcd"
)

func newApplyCommand() *cobra.Command {
	var files []string
	cmd := &cobra.Command{
		Use:   "apply [-f] FILE...",
		Short: "Create or replace the services in a file",
		Long: "Create or replace the services in a file of YAML or JSON: twill's own form, or Kubernetes Services with\n" +
			"their EndpointSlices. Other kinds are skipped. Nothing is written unless all of it is valid.\n" +
			"An interrupted apply can be run again.",
		Args: cobra.ArbitraryArgs,
	}
	cmd.Flags().StringArrayVarP(&files, "file", "f", nil, "`file` to read, or - for standard input; may be repeated")
	return withStore(cmd, func(cmd *cobra.Command, args []string, s *store.Store) error {
		set, err := interruptible(cmd.Context(), func() (*servicefile.Set, error) {
			return readServiceFiles(cmd, append(files, args...))
		})
		if err != nil {
			return err
		}
		results, err := guardedCatalog(cmd.Context(), s).Apply(cmd.Context(), set.Drafts)
		if refused, ok := errors.AsType[*etcd.DraftError](err); ok {
			return set.Locate(refused.Index, refused.Err)
		} else if err != nil {
			return err
		}
		warnOfResults(cmd, s, results...)
		return printResults(cmd, nil, results...)
	})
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
