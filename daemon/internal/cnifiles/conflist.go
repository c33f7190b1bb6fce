package cnifiles

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/containernetworking/cni/pkg/invoke"
	"github.com/containernetworking/cni/pkg/version"

	"twill/internal/node/layout"
	"twill/internal/node/state"
)

// PluginType returns the type of an entry of a network list, or "" if it is no JSON object with one.
func PluginType(entry string) string {
	var fields struct{ Type string }
	_ = json.Unmarshal([]byte(entry), &fields) // What is not JSON has no type.
	return fields.Type
}

// conflist returns the CNI network list. A runtime takes the latest of cniVersions that it knows,
// so those are only the ones that every chained plugin speaks. Plugins that are asked for replace those
// that were inherited.
func conflist(ctx context.Context, p layout.Paths, chained []string, inherited state.Inherited) ([]byte, error) {
	if len(chained) > 0 {
		inherited = state.Inherited{}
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
		name := PluginType(entry)
		path := filepath.Join(p.CNIBinDir, filepath.Base(name))
		info, err := invoke.GetVersionInfo(ctx, path, nil)
		// From a container, a plugin that needs the host's libraries or shell cannot be asked. The runtime can run it.
		if err != nil && inherited.CNIVersion != "" {
			info, err = version.PluginSupports(inherited.CNIVersion), nil
		} else if err != nil && isExecutable(path) {
			info, err = version.PluginSupports("0.3.0", "0.3.1", "0.4.0"), nil
		}
		if err != nil {
			return nil, fmt.Errorf("run the chained plugin %q: %w; install it in %s", name, err, p.CNIBinDir)
		}
		versions = slices.DeleteFunc(versions, func(v string) bool { return !slices.Contains(info.SupportedVersions(), v) })
		if len(versions) == 0 {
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

func isExecutable(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular() && info.Mode()&0o111 != 0
}
