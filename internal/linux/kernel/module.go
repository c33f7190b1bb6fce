package kernel

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// LoadModule loads a kernel module that the kernel does not load on demand, or not safely.
//
// IPVS and nftables load some modules with their own lock held. One that keeps state for each
// namespace then waits for any namespace that is ending, which waits for that lock, and no link can
// be changed until a reboot. So no request may be the first to need such a module.
func LoadModule(name string) error {
	requestModule(name)
	if state, _ := os.ReadFile("/sys/module/" + name + "/initstate"); string(state) == "live\n" {
		return nil
	}
	if _, err := RunProgram("modprobe", name); err != nil {
		return fmt.Errorf("load the %s module: %w; on the host, run: modprobe %s", name, err, name)
	}
	return nil
}

// requestModule needs no modprobe, which a container lacks. Asked by a holder of CAP_SYS_MODULE for
// a link that does not exist, the kernel tries the module of that name, and holds no lock meanwhile.
func requestModule(name string) {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return
	}
	defer unix.Close(socket)
	if request, err := unix.NewIfreq(name); err == nil {
		_ = unix.IoctlIfreq(socket, unix.SIOCGIFINDEX, request) // There is no such link either way.
	}
}
