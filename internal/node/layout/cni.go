package layout

// CNILoopback is the plugin that ours stands in for where it is missing.
const CNILoopback = "loopback"

// CNIVersions returns the versions of the CNI protocol that the plugin speaks, oldest first.
func CNIVersions() []string { return []string{"0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"} }

// PluginDirs is how the network list tells the plugin where the node's files are. A field that is
// left out has its default.
type PluginDirs struct {
	RunDir   string `json:"runDir,omitempty"`
	StateDir string `json:"stateDir,omitempty"`
	DataDir  string `json:"dataDir,omitempty"`
}

// PluginDirs returns the node's folders that the plugin uses.
func (p Paths) PluginDirs() PluginDirs {
	return PluginDirs{RunDir: p.RunDir, StateDir: p.StateDir, DataDir: p.CNIDataDir}
}
