package kernel

import (
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Running returns which of some programs run in the calling thread's network namespace, with the right to change
// it: any user can give a process any name. It sees only the processes of its own PID namespace.
func Running(programs ...string) map[string]bool {
	// This file is one inode for each network namespace, and needs no right to the process.
	const marker = "/net/dev"
	own, _ := os.Stat("/proc/thread-self" + marker)
	entries, _ := os.ReadDir("/proc") // What cannot be read is not seen.
	running := map[string]bool{}
	for _, entry := range entries {
		if name := entry.Name(); name[0] < '1' || name[0] > '9' {
			continue
		}
		dir := "/proc/" + entry.Name()
		comm, _ := os.ReadFile(dir + "/comm")
		if name := strings.TrimSpace(string(comm)); slices.Contains(programs, name) {
			theirs, _ := os.Stat(dir + marker)
			running[name] = running[name] || os.SameFile(own, theirs) && isNetAdmin(dir)
		}
	}
	return running
}

// isNetAdmin reports whether a process has CAP_NET_ADMIN in our user namespace or in the machine's. In a namespace
// of their own, all users have it. It reads only files that need no right to trace the process.
func isNetAdmin(dir string) bool {
	status, _ := os.ReadFile(dir + "/status") // A process that has gone has no capabilities.
	_, line, _ := strings.Cut(string(status), "\nCapPrm:\t")
	line, _, _ = strings.Cut(line, "\n")
	if permitted, _ := strconv.ParseUint(line, 16, 64); permitted&(1<<unix.CAP_NET_ADMIN) == 0 {
		return false
	}
	// The map of our own namespace reads the same for each of its processes, and only the machine's has every user.
	// A kernel without user namespaces has neither file.
	const everyUser = " 4294967295\n"
	own, _ := os.ReadFile("/proc/self/uid_map")
	theirs, _ := os.ReadFile(dir + "/uid_map")
	return string(theirs) == string(own) || strings.HasSuffix(string(theirs), everyUser)
}
