package kernel

import (
	"os"
	"slices"
	"strings"
)

// Running returns which of some programs run in the calling thread's network namespace. It sees only
// the processes of its own PID namespace.
func Running(programs ...string) map[string]bool {
	// This file is one inode for each network namespace, and needs no right to the process.
	const witness = "/net/dev"
	own, _ := os.Stat("/proc/thread-self" + witness)
	entries, _ := os.ReadDir("/proc") // What cannot be read is not seen.
	running := map[string]bool{}
	for _, entry := range entries {
		if name := entry.Name(); name[0] < '1' || name[0] > '9' {
			continue
		}
		dir := "/proc/" + entry.Name()
		comm, _ := os.ReadFile(dir + "/comm")
		if name := strings.TrimSpace(string(comm)); slices.Contains(programs, name) {
			theirs, _ := os.Stat(dir + witness)
			running[name] = running[name] || os.SameFile(own, theirs)
		}
	}
	return running
}
