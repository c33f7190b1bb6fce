package takeover

import "twill/internal/linux/kernel"

// Running is which of twill's predecessors run on the node.
type Running struct{ Flanneld, KubeProxy bool }

// FindRunning looks at the node's processes.
func FindRunning() Running {
	running := kernel.Running(Flanneld, KubeProxy)
	return Running{Flanneld: running[Flanneld], KubeProxy: running[KubeProxy]}
}
