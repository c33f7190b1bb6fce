package main

import (
	"errors"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"twill/internal/layout"
	"twill/internal/localapi"
	"twill/internal/store"
)

func addStoreFlags(flags *pflag.FlagSet, s *store.Settings) {
	flags.StringSliceVar(&s.Endpoints, "etcd-endpoints", s.Endpoints, "`URLs` of etcd")
	flags.StringVar(&s.Prefix, "etcd-prefix", s.Prefix, "`prefix` of the network's keys")
	flags.StringVar(&s.CAFile, "etcd-cafile", "", "`file` of the authority that signed etcd's certificate")
	flags.StringVar(&s.CertFile, "etcd-certfile", "", "`file` of the client's certificate")
	flags.StringVar(&s.KeyFile, "etcd-keyfile", "", "`file` of that certificate's key")
	flags.StringVar(&s.Username, "etcd-username", "", "`user` for etcd")
	flags.StringVar(&s.Password, "etcd-password", "", "that user's `password`; TWILL_ETCD_PASSWORD keeps it out of the process list")
}

// A storeRun is the body of a command that works on the store.
type storeRun func(cmd *cobra.Command, args []string, s *store.Store) error

// withStore gives a command the store that its flags name or, without any, the local daemon's.
func withStore(cmd *cobra.Command, run storeRun) *cobra.Command {
	var paths layout.Paths
	settings := store.DefaultSettings()
	addStoreFlags(cmd.Flags(), &settings)
	addRunDirFlag(cmd.Flags(), &paths)
	cmd.Flags().SortFlags = false
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		named := false
		cmd.Flags().Visit(func(f *pflag.Flag) { named = named || strings.HasPrefix(f.Name, "etcd-") })
		if !named {
			if local, err := askDaemon[store.Settings](cmd, paths, localapi.PathStore); err == nil {
				settings = local
			} else if !errors.Is(err, localapi.ErrNoDaemon) {
				return err
			}
		}
		s, err := store.Open(settings)
		if err != nil {
			return usageError{err}
		}
		defer s.Close()
		return run(cmd, args, s)
	}
	return cmd
}
