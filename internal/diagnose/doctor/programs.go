package doctor

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"

	"twill/internal/diagnose"
	"twill/internal/linux/kernel"
	"twill/internal/netfilter/foreign"
	"twill/internal/node/layout"
	"twill/internal/node/runtimes"
	"twill/internal/node/statefile"
	"twill/internal/provision/takeover"
)

func (e *exam) checkRivals(context.Context) (found []*diagnose.Finding, _ error) {
	running := kernel.Running(takeover.Flanneld, takeover.KubeProxy)
	serves := e.node != nil && e.node.Engine != "off"
	if running[takeover.Flanneld] {
		found = append(found, diagnose.Found(diagnose.RivalRuns, "flanneld runs on this node").Seen("It would undo twill's routes, so twill leaves the node to it").
			Fix("Stop it, and twill takes over: see `twill migrate --check`"))
	}
	if running[takeover.KubeProxy] && serves {
		found = append(found, diagnose.Found(diagnose.RivalRuns, "kube-proxy runs beside twill's %s engine", e.node.Engine).Seen("Both write rules for the same services").
			Fix("Stop it, or leave the services to it with --services off"))
	}
	rules, err := foreign.Survey()
	if rules.KubeProxy != "" && serves {
		found = append(found, diagnose.Found(diagnose.RivalRules, "kube-proxy's rules are still in the kernel").Mild().
			Seen("They are those of its %s mode, and would serve what twill no longer does", rules.KubeProxy).Fix("Stop kube-proxy and restart the daemon, which removes them"))
	}
	return found, errors.Join(err, rules.Legacy)
}

func (e *exam) checkCNI(context.Context) (found []*diagnose.Finding, _ error) {
	p := e.Paths
	if e.status != nil && !e.status.Ready {
		return nil, nil // The files are written once it is.
	}
	for _, path := range []string{p.Conflist(), p.PluginBinary()} {
		if _, err := os.Stat(path); err != nil {
			found = append(found, e.node.Restore(diagnose.Found(diagnose.CNIFiles, "No runtime can start a pod without %s", filepath.Base(path)).Seen("%v", err)))
		}
	}
	if conf := takeover.ActiveConf(p); conf.File != "" && conf.File < p.Conflist() {
		found = append(found, diagnose.Found(diagnose.RivalConf, "Another CNI network comes before twill's").
			Seen("Runtimes take the first file by name, which is %s, of the plugin %q", conf.File, conf.Plugins[0].Type).
			Fix("Move it away, and start again the pods that it has made", diagnose.Shell("mv %s %s", conf.File, conf.File+".off")))
	}
	// The machine is the one whose usual folder this is.
	root, usual := strings.CutSuffix(p.CNIConfDir, layout.Default().CNIConfDir)
	if !usual {
		root = ""
	}
	places := runtimes.Find(root + "/")
	for _, want := range []struct {
		dirs []string
		file string
	}{{places.BinDirs, p.PluginBinary()}, {places.ConfDirs, p.Conflist()}} {
		for _, dir := range want.dirs {
			if name := filepath.Base(want.file); !statefile.Exists(filepath.Join(dir, name)) {
				found = append(found, diagnose.Found(diagnose.RuntimeFolder, "A container runtime looks for %s in another folder", name).
					Seen("It reads %s, and twill's file is in %s", dir, filepath.Dir(want.file)).
					Fix("Link it there", diagnose.Shell("mkdir -p %s", dir), diagnose.Shell("ln -s %s %s", want.file, dir)))
			}
		}
	}
	return found, nil
}
