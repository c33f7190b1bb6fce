// Command twill-cni is the CNI plugin that wires a pod to its node.
package main

import (
	"os"

	"twill/plugin"
)

func main() {
	if !plugin.Run(os.Args) {
		os.Exit(1)
	}
}
