// Package fastpath takes the packets of established flows between a pod's veth and the VXLAN device, past the
// bridge, routing and netfilter.
//
// It decides nothing itself. It watches a flow's packets take the ordinary path, and repeats what the kernel did
// for as long as one of them in every half second still gets through unchanged. The programs are written here,
// instruction by instruction, so that building needs no C compiler. They end with the process, and the
// ordinary path then carries everything.
package fastpath

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/internal/linux/bridge"
	"twill/internal/linux/kernel"
)

// mostFlows is how many are remembered. The one that was used least recently makes room, and is learned again.
const mostFlows = 1 << 15

// name is what bpftool shows for the map and the programs.
const name = "twill_fast"

// A Path is the loaded programs, and the links that they are on. It is for use by one goroutine.
type Path struct {
	flows *ebpf.Map
	// entries and exits are by direction.
	entries, exits [2]*ebpf.Program
	attached       map[int][]link.Link
}

// Open loads the programs, or says why this node cannot.
func Open() (_ *Path, err error) {
	p := &Path{attached: map[int][]link.Link{}}
	const loopback = 1
	if _, err = query(loopback); err == nil {
		p.flows, err = ebpf.NewMap(&ebpf.MapSpec{Name: name, Type: ebpf.LRUHash, KeySize: keySize, ValueSize: valueSize, MaxEntries: mostFlows})
	}
	load := func(write func(int, direction) asm.Instructions, d direction) (program *ebpf.Program) {
		if err == nil {
			program, err = ebpf.NewProgram(&ebpf.ProgramSpec{Name: name, Type: ebpf.SchedCLS, License: "Apache-2.0", Instructions: write(p.flows.FD(), d)})
		}
		return program
	}
	for _, d := range []direction{out, in} {
		p.entries[d], p.exits[d] = load(entry, d), load(exit, d)
	}
	if err == nil {
		return p, nil
	}
	p.Close()
	if errors.Is(err, unix.EPERM) {
		return nil, errors.New("the daemon may not use eBPF; give it CAP_BPF")
	}
	if _, refused := errors.AsType[*ebpf.VerifierError](err); refused {
		return nil, fmt.Errorf("the kernel refuses its programs: %w", err)
	}
	return nil, fmt.Errorf("the kernel lacks the eBPF of Linux 6.6: %w", err)
}

func query(index int) (*link.QueryResult, error) {
	return link.QueryPrograms(link.QueryOptions{Target: index, Attach: ebpf.AttachTCXIngress})
}

// Keep puts the programs on the tunnels, and on the pods' links that need nothing of what they skip.
func (p *Path) Keep(tunnels []string, mtu int) error {
	want, err := pick(tunnels, mtu)
	if err != nil {
		return err
	}
	for index := range p.attached {
		if _, ok := want[index]; !ok {
			p.detach(index)
		}
	}
	var errs []error
	for index, entering := range want {
		if p.attached[index] == nil {
			errs = append(errs, p.attach(index, entering))
		}
	}
	return errors.Join(errs...)
}

// pick returns the links' indexes, each with the direction of the packets that enter the node there.
func pick(tunnels []string, mtu int) (map[int]direction, error) {
	ports, err := bridge.Ports()
	if err != nil {
		return nil, err
	}
	qdiscs, err := kernel.Dump(func() ([]netlink.Qdisc, error) { return netlink.QdiscList(nil) })
	if err != nil {
		return nil, fmt.Errorf("list the queueing disciplines: %w", err)
	}
	want := map[int]direction{}
	for _, port := range ports {
		// A pod with a larger MTU must hear from the kernel that its packets are too big.
		if port.Type() == "veth" && port.Attrs().MTU <= mtu {
			want[port.Attrs().Index] = out
		}
	}
	// The bandwidth plugin's limits, and other programs' filters, hang on these.
	for _, q := range qdiscs {
		if q.Type() != "noqueue" {
			delete(want, q.Attrs().LinkIndex)
		}
	}
	for _, name := range tunnels {
		if tunnel, _ := kernel.FindLink(name); tunnel != nil { // The backend reports a device that it cannot have.
			want[tunnel.Attrs().Index] = in
		}
	}
	return want, nil
}

func (p *Path) attach(index int, entering direction) error {
	for hook, program := range map[ebpf.AttachType]*ebpf.Program{ebpf.AttachTCXIngress: p.entries[entering], ebpf.AttachTCXEgress: p.exits[1-entering]} {
		l, err := link.AttachTCX(link.TCXOptions{Interface: index, Attach: hook, Program: program})
		if err != nil {
			if p.detach(index); errors.Is(err, unix.ENODEV) {
				return nil
			}
			return fmt.Errorf("put the fast path on link %d: %w", index, err)
		}
		p.attached[index] = append(p.attached[index], l)
	}
	return nil
}

func (p *Path) detach(index int) {
	for _, l := range p.attached[index] {
		_ = l.Close() // Only a second close fails.
	}
	delete(p.attached, index)
}

// Close takes the programs off every link.
func (p *Path) Close() {
	for _, index := range slices.Collect(maps.Keys(p.attached)) {
		p.detach(index)
	}
	// Each of these allows nil.
	for _, program := range append(p.entries[:], p.exits[:]...) {
		_ = program.Close()
	}
	_ = p.flows.Close()
}

// IsOn reports whether the kernel has one of the programs on a link.
func IsOn(linkName string) bool {
	device, _ := kernel.FindLink(linkName) // What cannot be read is missing.
	if device == nil {
		return false
	}
	found, err := query(device.Attrs().Index)
	return err == nil && slices.ContainsFunc(found.Programs, func(attached link.AttachedProgram) bool {
		program, err := ebpf.NewProgramFromID(attached.ID)
		if err != nil {
			// Reading its name takes CAP_SYS_ADMIN.
			return errors.Is(err, unix.EPERM)
		}
		defer program.Close()
		info, err := program.Info()
		return err == nil && info.Name == name
	})
}
