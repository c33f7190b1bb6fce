package podrun

import (
	"fmt"
	"runtime"

	"golang.org/x/sys/unix"

	"twill/internal/node/layout"
	"twill/internal/node/statefile"
)

// UseResolver makes the processes that the calling goroutine starts see the pods' resolv.conf, if
// the daemon serves names. The goroutine must be about to end, since its thread is spoiled.
func UseResolver(paths layout.Paths) error {
	if !statefile.Exists(paths.ResolvConf()) {
		return nil
	}
	runtime.LockOSThread()
	err := unix.Unshare(unix.CLONE_NEWNS)
	if err == nil {
		err = unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, "")
	}
	if err == nil {
		err = unix.Mount(paths.ResolvConf(), layout.HostResolvConf, "", unix.MS_BIND, "")
	}
	if err != nil {
		return fmt.Errorf("the pod cannot resolve services: mount over %s: %w", layout.HostResolvConf, err)
	}
	return nil
}
