package kernel

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"twill/svc"
)

// A Listener is a socket of the node that waits for clients.
type Listener struct {
	svc.Frontend
	inode string
}

// Listeners lists the TCP and UDP sockets that wait for clients. It is for reports, and leaves out
// what it cannot read.
func Listeners() []Listener {
	const listening, unconnected = "0A", "07"
	var all []Listener
	for protocol, state := range map[svc.Protocol]string{svc.TCP: listening, svc.UDP: unconnected} {
		for _, family := range []string{"", "6"} {
			table, _ := os.ReadFile("/proc/thread-self/net/" + protocol.String() + family)
			for line := range strings.Lines(string(table)) {
				if f := strings.Fields(line); len(f) > 9 && f[3] == state {
					all = append(all, Listener{svc.Frontend{Addr: parseSocketAddr(f[1]), Protocol: protocol}, f[9]})
				}
			}
		}
	}
	return all
}

// parseSocketAddr reads an address as /proc/net prints it: in hexadecimal, each word in host order.
func parseSocketAddr(text string) netip.AddrPort {
	words, portText, _ := strings.Cut(text, ":")
	var raw []byte
	for ; len(words) >= 8; words = words[8:] {
		word, _ := strconv.ParseUint(words[:8], 16, 32)
		raw = binary.NativeEndian.AppendUint32(raw, uint32(word))
	}
	port, _ := strconv.ParseUint(portText, 16, 16)
	return netip.AddrPortFrom(Addr(raw), uint16(port))
}

// Answers reports whether the socket would get a frontend's connections.
func (l Listener) Answers(f svc.Frontend) bool {
	bound, addr := l.Addr.Addr(), f.Addr.Addr()
	return l.Protocol == f.Protocol && l.Addr.Port() == f.Addr.Port() &&
		(bound == addr || bound.IsUnspecified() && (bound.Is6() || addr.Is4()))
}

// Process returns the name of the process that holds the socket, and a description with its id. It
// cannot see one outside this process's PID namespace.
func (l Listener) Process() (name, description string) {
	descriptors, _ := filepath.Glob("/proc/[0-9]*/fd/*") // The pattern is well formed.
	for _, path := range descriptors {
		if target, _ := os.Readlink(path); target == "socket:["+l.inode+"]" {
			dir := filepath.Dir(filepath.Dir(path))
			comm, _ := os.ReadFile(filepath.Join(dir, "comm"))
			name = strings.TrimSuffix(string(comm), "\n")
			return name, fmt.Sprintf("the process %q (pid %s)", name, filepath.Base(dir))
		}
	}
	return "", "a process that twill cannot see"
}
