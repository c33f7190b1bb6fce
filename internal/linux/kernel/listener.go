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

// A Process is one that holds a socket.
type Process struct {
	Name string
	ID   int
}

func (p Process) String() string {
	if p.ID == 0 {
		return "a process that twill cannot see"
	}
	return fmt.Sprintf("the process %q (pid %d)", p.Name, p.ID)
}

// Process returns the one that holds the socket, or the zero Process.
func (l Listener) Process() Process { return Processes([]Listener{l})[l] }

// Processes returns those that hold some sockets. It cannot see one outside this process's PID namespace.
func Processes(listeners []Listener) map[Listener]Process {
	wanted, found := map[string]Listener{}, map[Listener]Process{}
	for _, l := range listeners {
		wanted["socket:["+l.inode+"]"] = l
	}
	descriptors, _ := filepath.Glob("/proc/[0-9]*/fd/*") // The pattern is well formed.
	for i := 0; i < len(descriptors) && len(wanted) > 0; i++ {
		target, _ := os.Readlink(descriptors[i])
		if l, ok := wanted[target]; ok {
			dir := filepath.Dir(filepath.Dir(descriptors[i]))
			comm, _ := os.ReadFile(filepath.Join(dir, "comm"))
			id, _ := strconv.Atoi(filepath.Base(dir))
			found[l] = Process{strings.TrimSuffix(string(comm), "\n"), id}
			delete(wanted, target)
		}
	}
	return found
}
