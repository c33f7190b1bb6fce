package cnifiles

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"twill/internal/node/layout"
	"twill/internal/node/runtimes"
	"twill/internal/node/state"
	"twill/internal/node/statefile"
	"twill/internal/reconcile/loop"
)

// serveRuntimes puts the plugin and the network also where each installed runtime looks, and keeps looking, since
// a runtime may be installed later. An operator who has named the folders is taken at their word.
func (k *Keeper) serveRuntimes(context.Context) error {
	list, written := k.list.Get()
	if !written {
		clear(k.runtimeFiles)
		return loop.ErrWaiting
	}
	p, usual := k.in.State.Paths, layout.Default()
	if p.CNIBinDir != usual.CNIBinDir || p.CNIConfDir != usual.CNIConfDir {
		return nil
	}
	var errs []error
	keep := func(path string, write func(string) error) {
		k.remember(path)
		errs = append(errs, k.runtimeFiles.keep(path, k.finder.Witness, write))
	}
	link := func(path string) error { return statefile.Link(path, p.PluginBinary()) }
	places := runtimes.Find("/")
	for _, dir := range places.BinDirs {
		// A folder may be a link to the usual one.
		if sameFile(dir, p.CNIBinDir) {
			continue
		}
		keep(filepath.Join(dir, layout.CNIPlugin), link)
		if loopback := filepath.Join(dir, layout.CNILoopback); !statefile.Exists(loopback) {
			keep(loopback, link)
		}
	}
	for _, dir := range places.ConfDirs {
		keep(filepath.Join(dir, filepath.Base(p.Conflist())), writer(list))
	}
	if places.NetavarkDir != "" {
		keep(filepath.Join(places.NetavarkDir, layout.CNIPlugin), link)
		network, err := runtimes.NetavarkNetwork(p.PluginDirs())
		keep(places.NetavarkNetwork, writer(network))
		errs = append(errs, err)
	}
	if err := errors.Join(errs...); err != nil {
		return fmt.Errorf("a container runtime may not find twill: %w", err)
	}
	return nil
}

func sameFile(a, b string) bool {
	first, _ := os.Stat(a) // A file that is missing is the same as no other.
	second, _ := os.Stat(b)
	return os.SameFile(first, second)
}

// remember notes a file for a reset, before it is made.
func (k *Keeper) remember(path string) {
	if !slices.Contains(k.in.State.Saved().Files, path) {
		k.in.State.Update(func(saved *state.Saved) { saved.Files = append(slices.Clip(saved.Files), path) })
	}
}
