package daemon

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"twill/internal/node/layout"
	"twill/internal/node/runtimes"
	"twill/internal/node/statefile"
)

// serveRuntimes puts the plugin and the network also where each installed runtime looks. An
// operator who has named the folders is taken at their word.
func (s *session) serveRuntimes(list []byte) error {
	p, usual := s.config.Paths, layout.Default()
	if p.CNIBinDir != usual.CNIBinDir || p.CNIConfDir != usual.CNIConfDir {
		return nil
	}
	places := runtimes.Find("/")
	var errs []error
	link := func(path string) {
		s.remember(path)
		errs = append(errs, statefile.Link(path, p.PluginBinary()))
	}
	write := func(path string, text []byte) {
		s.remember(path)
		_, err := statefile.Write(path, text, 0o644)
		errs = append(errs, err)
	}
	for _, dir := range places.BinDirs {
		// A folder may be a link to the usual one.
		if !sameFile(dir, p.CNIBinDir) {
			link(filepath.Join(dir, layout.CNIPlugin))
		}
		if loopback := filepath.Join(dir, layout.CNILoopback); !statefile.Exists(loopback) {
			link(loopback)
		}
	}
	for _, dir := range places.ConfDirs {
		write(filepath.Join(dir, filepath.Base(p.Conflist())), list)
	}
	if places.NetavarkDir != "" {
		link(filepath.Join(places.NetavarkDir, layout.CNIPlugin))
		network, err := runtimes.NetavarkNetwork(p.PluginDirs())
		write(places.NetavarkNetwork, network)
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
func (s *session) remember(path string) {
	if !slices.Contains(s.state.get().Files, path) {
		s.state.update(s.health, func(saved *savedState) { saved.Files = append(slices.Clip(saved.Files), path) })
	}
}

// removeInstalled deletes what the daemon has put in the runtimes' folders, the lists first, so that
// no runtime starts another pod. A loopback plugin that has taken our link's place stays.
func removeInstalled(p layout.Paths, files []string) error {
	return statefile.Remove(slices.DeleteFunc(slices.Concat([]string{p.Conflist()}, files, []string{loopbackPlugin(p)}), isOthersLoopback)...)
}

func isOthersLoopback(path string) bool {
	target, _ := os.Readlink(path) // What is no link is not ours.
	return filepath.Base(path) == layout.CNILoopback && filepath.Base(target) != layout.CNIPlugin
}
