package plugin

import (
	"cmp"
	"fmt"
	"os"
	"strings"

	"twill/internal/node/pods"
)

// callingRuntime names the program that has started the plugin, if it is a runtime that twill knows. A GC has no
// arguments, so this is all that tells whose it is.
func callingRuntime() pods.Runtime {
	name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", os.Getppid())) // One that cannot be seen is not known.
	return pods.RuntimeNamed(strings.TrimSpace(string(name)))
}

// runtimeOf names the runtime of a new pod, by its arguments where they tell.
func runtimeOf(a pods.Attachment, env map[string]string) pods.Runtime {
	return cmp.Or(pods.RuntimeByArgs(a, env), callingRuntime())
}
