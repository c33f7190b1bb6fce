// Package takeover finds what flannel has set up on a node, and makes it twill's.
package takeover

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/containernetworking/cni/libcni"

	"twill/internal/node/layout"
)

// The programs whose place twill takes.
const (
	Flanneld  = "flanneld"
	KubeProxy = "kube-proxy"
)

// A Conf is the CNI network that a runtime would use if twill's were not there. The zero value is none.
type Conf struct {
	File    string
	Name    string
	Version string
	Plugins []Plugin
}

// A Plugin is one entry of a network list.
type Plugin struct {
	Type string
	Text json.RawMessage
}

// ActiveConf returns the first network in the runtime's folder that can be read, as runtimes do.
func ActiveConf(p layout.Paths) Conf {
	files, _ := libcni.ConfFiles(p.CNIConfDir, []string{".conf", ".conflist", ".json"}) // Without a folder there is none.
	slices.Sort(files)
	for _, file := range files {
		list, err := loadList(file)
		if err != nil || len(list.Plugins) == 0 || list.Plugins[0].Network.Type == layout.CNIPlugin {
			continue
		}
		c := Conf{File: file, Name: list.Name, Version: list.CNIVersion}
		for _, plugin := range list.Plugins {
			c.Plugins = append(c.Plugins, Plugin{plugin.Network.Type, plugin.Bytes})
		}
		return c
	}
	return Conf{}
}

func loadList(file string) (*libcni.NetworkConfigList, error) {
	text, err := os.ReadFile(file)
	if err != nil {
		return nil, err
	}
	if filepath.Ext(file) != ".conflist" {
		var head struct{ Name, CNIVersion string }
		if err := json.Unmarshal(text, &head); err != nil {
			return nil, err
		}
		text = fmt.Appendf(nil, `{"name":%q,"cniVersion":%q,"plugins":[%s]}`, head.Name, head.CNIVersion, text)
	}
	return libcni.NetworkConfFromBytes(text)
}

// IsFlannel reports whether flannel's plugin makes the pods.
func (c Conf) IsFlannel() bool { return len(c.Plugins) > 0 && c.Plugins[0].Type == "flannel" }

// Obstacle returns why twill must not take this network's place, or nil.
func (c Conf) Obstacle() error {
	// podman and CRI-O come with a bridge network, which no cluster's pods use.
	if len(c.Plugins) == 0 || slices.Contains([]string{"podman", "crio"}, c.Name) {
		return nil
	}
	if !c.IsFlannel() {
		return fmt.Errorf("the active CNI network, in %s, is %q's and not flannel's, and twill cannot adopt its pods; drain the node, and remove that network and its file",
			c.File, c.Plugins[0].Type)
	}
	var flannel struct{ Delegate struct{ Type, Bridge string } }
	_ = json.Unmarshal(c.Plugins[0].Text, &flannel) // libcni has read it.
	if d := flannel.Delegate; c.Name != layout.CNINetwork || d.Type != "" && d.Type != "bridge" || d.Bridge != "" && d.Bridge != layout.Bridge {
		return fmt.Errorf("flannel's network in %s is not the usual %s on the bridge %s, and twill cannot adopt its pods; drain the node, and remove that file",
			c.File, layout.CNINetwork, layout.Bridge)
	}
	return nil
}

// Chained returns the plugins that follow flannel's, less portmap, whose work twill does.
func (c Conf) Chained() (entries []string) {
	for _, plugin := range c.Plugins {
		if c.IsFlannel() && plugin.Type != "flannel" && plugin.Type != "portmap" {
			entries = append(entries, string(plugin.Text))
		}
	}
	return entries
}
