// Command twill-cni is the CNI plugin that wires a pod to its node.
package main

import (
	"os"
	"runtime"
	"runtime/debug"

	"twill/plugin"
)

func main() {
	// The work is one thread's, and over in milliseconds. Idle threads and collections would only wake other cores.
	runtime.GOMAXPROCS(1)
	debug.SetGCPercent(-1)
	if !plugin.Run(os.Args) {
		os.Exit(1)
	}
}
