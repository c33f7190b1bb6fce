package daemon

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/containernetworking/cni/pkg/invoke"
	"github.com/containernetworking/cni/pkg/version"

	"twill/internal/linux/watchdog"
	"twill/internal/node/layout"
	"twill/internal/node/statefile"
	"twill/internal/reconcile/repair"
	"twill/internal/reconcile/unwind"
	"twill/subnet"
)

// keepFiles writes the files that tell a runtime that it may start pods, once that is so, and from then
// on keeps them and the sysctls as they are.
func (s *session) keepFiles(ctx context.Context) {
	var wg sync.WaitGroup
	defer unwind.Wait(&wg)
	ticker := time.NewTicker(pollInterval)
	defer ticker.Stop()
	var (
		list     []byte
		stamps   statefile.Stamps
		nextLook time.Time
		// proven says that the files have been compared since they were stamped.
		proven bool
	)
	write := func() (err error) {
		if list, err = s.writeFiles(ctx); err == nil {
			s.health.set(partRuntimes, s.serveRuntimes(list))
			stamps, proven = s.stampFiles(), false
		}
		return err
	}
	for {
		switch changed := stamps.Changed(); {
		case stamps == nil && s.health.unready(partFiles) == nil:
			s.applySettings(s.settings(), nil)
			err := write()
			if s.health.set(partFiles, err); err != nil {
				s.health.changed.Lower()
				break
			}
			s.config.Log.Info("ready", "subnets", s.lease.Subnets(), "backend", s.network.Backend.Type, "engine", s.router.Engine(), "mtu", s.transport.MTU())
			watchdog.Systemd.Ready()
			s.source.ready()
			wg.Go(func() { s.keepSettings(ctx) })
		case stamps == nil || s.repairs.Holds(repair.File):
		case len(changed) > 0:
			err := write()
			if s.health.set(partLostFiles, err); err == nil {
				for _, path := range changed {
					s.repairs.Repaired(repair.File, path)
				}
			}
			s.health.changed.Lower()
		case !proven:
			// A file that was harmed between its write and its stamp looks unchanged, until it is put right here.
			_, err := s.writeFiles(ctx)
			s.health.set(partLostFiles, err)
			s.health.changed.Lower()
			proven, nextLook = err == nil, time.Time{}
		case time.Now().After(nextLook):
			// A runtime may have been installed since.
			s.health.set(partRuntimes, s.serveRuntimes(list))
			all := s.stampFiles()
			maps.Copy(all, stamps)
			stamps = all
			nextLook = time.Now().Add(resyncInterval / 4)
		}
		if stamps != nil && !s.repairs.Holds(repair.File) {
			s.state.keep(s.health, s.repairs.Repaired)
		}
		select {
		case <-ctx.Done():
			return
		case <-s.health.changed:
		case <-ticker.C:
		}
	}
}

// stampFiles leaves out a runtime's file that could not be written, which is reported as such.
func (s *session) stampFiles() statefile.Stamps {
	p := s.config.Paths
	optional := slices.DeleteFunc(append([]string{loopbackPlugin(p), p.ResolvConf()}, s.state.get().Files...),
		func(path string) bool { return !statefile.Exists(path) || isOthersLoopback(path) })
	return statefile.Stamp(append(optional, p.SubnetFile, p.PluginBinary(), p.Conflist())...)
}

// writeFiles returns the network list that it wrote.
func (s *session) writeFiles(ctx context.Context) ([]byte, error) {
	p := s.config.Paths
	if _, err := statefile.Write(p.SubnetFile, subnetFile(s.network, s.lease, s.transport.MTU(), s.config.Masquerade), 0o644); err != nil {
		return nil, err
	}
	if dns := s.dns.Load(); dns != nil {
		if _, err := statefile.Write(p.ResolvConf(), dns.ResolvConf(), 0o644); err != nil {
			return nil, err
		}
	}
	if err := installPlugin(s.config.Plugin, p); err != nil {
		return nil, err
	}
	list, err := conflist(ctx, p, s.config.ChainedPlugins, s.state.get().Inherited)
	if err == nil {
		_, err = statefile.Write(p.Conflist(), list, 0o644)
	}
	return list, err
}

func installPlugin(source string, p layout.Paths) error {
	if source == "" {
		program, _ := os.Executable() // Without it, the read below fails.
		if source = filepath.Join(filepath.Dir(program), layout.CNIPlugin); !statefile.Exists(source) && statefile.Exists(p.PluginBinary()) {
			source = p.PluginBinary()
		}
	}
	binary, err := os.Open(source)
	if err != nil {
		return fmt.Errorf("find the CNI binary: %w; put %s beside twill, or name it with --cni-plugin", err, layout.CNIPlugin)
	}
	defer binary.Close()
	info, err := binary.Stat()
	if err != nil {
		return err
	}
	if _, err := statefile.WriteFrom(p.PluginBinary(), io.NewSectionReader(binary, 0, info.Size()), 0o755); err != nil {
		return err
	}
	if link := loopbackPlugin(p); !statefile.Exists(link) {
		return os.Symlink(layout.CNIPlugin, link)
	}
	return nil
}

func loopbackPlugin(p layout.Paths) string { return filepath.Join(p.CNIBinDir, layout.CNILoopback) }

// conflist returns the CNI network list. A runtime takes the latest of cniVersions that it knows,
// so those are only the ones that every chained plugin speaks. Plugins that are asked for replace those
// that were inherited.
func conflist(ctx context.Context, p layout.Paths, chained []string, inherited inheritance) ([]byte, error) {
	if len(chained) > 0 {
		inherited = inheritance{}
	}
	ours, err := json.Marshal(struct {
		Type         string          `json:"type"`
		Capabilities map[string]bool `json:"capabilities"`
		layout.PluginDirs
	}{layout.CNIPlugin, map[string]bool{"ips": true, "mac": true, "portMappings": true}, p.PluginDirs()})
	if err != nil {
		return nil, err
	}
	plugins, versions := []json.RawMessage{ours}, layout.CNIVersions()
	for _, entry := range slices.Concat(chained, inherited.Chained) {
		name := pluginType(entry)
		info, err := invoke.GetVersionInfo(ctx, filepath.Join(p.CNIBinDir, filepath.Base(name)), nil)
		if err != nil && inherited.CNIVersion != "" {
			// From a container, a plugin that needs the host's libraries cannot be asked.
			info, err = version.PluginSupports(inherited.CNIVersion), nil
		}
		if err != nil {
			return nil, fmt.Errorf("run the chained plugin %q: %w; install it in %s", name, err, p.CNIBinDir)
		}
		if versions = slices.DeleteFunc(versions, func(v string) bool { return !slices.Contains(info.SupportedVersions(), v) }); len(versions) == 0 {
			return nil, fmt.Errorf("the chained plugin %q speaks no CNI version from 0.3.0 on; upgrade it", name)
		}
		plugins = append(plugins, json.RawMessage(entry))
	}
	// Runtimes that predate cniVersions predate CNI 1.1 too.
	list, err := json.MarshalIndent(struct {
		CNIVersion  string            `json:"cniVersion"`
		CNIVersions []string          `json:"cniVersions"`
		Name        string            `json:"name"`
		Plugins     []json.RawMessage `json:"plugins"`
	}{min(versions[len(versions)-1], "1.0.0"), versions, layout.CNINetwork, plugins}, "", "  ")
	return append(list, '\n'), err
}

// subnetFile returns flannel's subnet.env.
func subnetFile(network subnet.Config, lease subnet.Lease, mtu int, masquerade bool) (text []byte) {
	for i, r := range network.Ranges {
		prefix, own := "FLANNEL_", lease.Blocks[i].Subnet
		if r.Family() == subnet.IPv6 {
			prefix += "IPV6_"
		}
		text = fmt.Appendf(text, "%sNETWORK=%s\n%[1]sSUBNET=%[3]s/%d\n", prefix, r.Network, subnet.Gateway(own), own.Bits())
	}
	return fmt.Appendf(text, "FLANNEL_MTU=%d\nFLANNEL_IPMASQ=%t\n", mtu, masquerade)
}

// readSubnetFile returns the subnets in a subnet.env, which may be missing.
func readSubnetFile(path string) []netip.Prefix {
	text, _ := os.ReadFile(path)
	return parseSubnetFile(string(text))
}

func parseSubnetFile(text string) (subnets []netip.Prefix) {
	for line := range strings.Lines(strings.TrimPrefix(text, "\ufeff")) {
		key, value, _ := strings.Cut(strings.TrimSpace(line), "=")
		if p, err := netip.ParsePrefix(strings.Trim(value, `"'`)); err == nil && (key == "FLANNEL_SUBNET" || key == "FLANNEL_IPV6_SUBNET") {
			subnets = append(subnets, p.Masked())
		}
	}
	return subnets
}
