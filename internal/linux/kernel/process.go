package kernel

import (
	"iter"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Running returns which of some programs run in the calling thread's network namespace, with the right to change
// it: any user can give a process any name. It sees only the processes of its own PID namespace.
func Running(programs ...string) map[string]bool {
	running := map[string]bool{}
	for name := range processes(programs) {
		running[name] = true
	}
	return running
}

// CommandLines returns the arguments of each process of a program that Running would count.
func CommandLines(program string) (lines [][]string) {
	for _, dir := range processes([]string{program}) {
		if text, err := os.ReadFile(dir + "/cmdline"); err == nil {
			lines = append(lines, strings.Split(strings.TrimSuffix(string(text), "\x00"), "\x00"))
		}
	}
	return lines
}

// processes yields the name of each such process, and its folder in /proc.
func processes(programs []string) iter.Seq2[string, string] {
	return func(yield func(string, string) bool) {
		// This file is one inode for each network namespace, and needs no right to the process.
		const marker = "/net/dev"
		own, _ := os.Stat("/proc/thread-self" + marker)
		entries, _ := os.ReadDir("/proc") // What cannot be read is not seen.
		for _, entry := range entries {
			if name := entry.Name(); name[0] < '1' || name[0] > '9' {
				continue
			}
			dir := "/proc/" + entry.Name()
			comm, _ := os.ReadFile(dir + "/comm")
			name := strings.TrimSpace(string(comm))
			if !slices.Contains(programs, name) {
				continue
			}
			theirs, _ := os.Stat(dir + marker)
			if os.SameFile(own, theirs) && isNetAdmin(dir) && !yield(name, dir) {
				return
			}
		}
	}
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
