package podrun

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"

	"golang.org/x/sys/unix"

	"twill/internal/linux/kernel"
	"twill/internal/node/layout"
	"twill/internal/node/statefile"
)

// resolvedDir holds the socket through which glibc asks systemd-resolved without reading resolv.conf, and the
// files that resolv.conf may be a link to. nscdDir holds another such socket.
const (
	resolvedDir = "/run/systemd/resolve"
	nscdDir     = "/run/nscd"
)

// UseResolver makes the processes that the calling goroutine starts resolve names through the daemon, if that serves
// any, until the context ends. The goroutine must be about to end, since its thread is spoiled.
func UseResolver(ctx context.Context, paths layout.Paths) error {
	if !statefile.Exists(paths.ResolvConf()) {
		return nil
	}
	runtime.LockOSThread()
	if err := isolateResolver(paths); err != nil {
		return fmt.Errorf("the pod cannot resolve services: %w", err)
	}
	mounts, err := os.Open("/proc/thread-self/ns/mnt")
	if err != nil {
		return err
	}
	go func() {
		defer mounts.Close()
		_ = keepResolvConf(ctx, mounts, paths) // The pod then has its names for as long as the node's file stays.
	}()
	return nil
}

func isolateResolver(paths layout.Paths) error {
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return fmt.Errorf("make a mount namespace: %w", err)
	}
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""); err != nil {
		return fmt.Errorf("make the pod's mounts its own: %w", err)
	}
	for _, dir := range []string{resolvedDir, nscdDir} {
		if err := unix.Mount("twill", dir, "tmpfs", 0, "mode=755"); err != nil && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("hide %s: %w", dir, err)
		}
	}
	for _, name := range []string{"stub-resolv.conf", "resolv.conf"} {
		if err := os.WriteFile(filepath.Join(resolvedDir, name), nil, 0o644); err != nil && !errors.Is(err, unix.ENOENT) {
			return err
		}
	}
	return mountResolvConf(paths)
}

func mountResolvConf(paths layout.Paths) error {
	ours, _ := os.Stat(paths.ResolvConf()) // A file that is missing is the same as no other.
	if seen, _ := os.Stat(layout.HostResolvConf); os.SameFile(ours, seen) {
		return nil
	}
	if err := unix.Mount(paths.ResolvConf(), layout.HostResolvConf, "", unix.MS_BIND, ""); err != nil {
		return fmt.Errorf("mount over %s: %w", layout.HostResolvConf, err)
	}
	return nil
}

// keepResolvConf mounts the file again whenever the node's is replaced, which takes the mount with it. The kernel
// announces that, but not that a link has been given another target.
func keepResolvConf(ctx context.Context, mounts *os.File, paths layout.Paths) error {
	runtime.LockOSThread() // It stays locked, so that it ends with the goroutine.
	if err := errors.Join(unix.Unshare(unix.CLONE_FS), unix.Setns(int(mounts.Fd()), unix.CLONE_NEWNS)); err != nil {
		return err
	}
	table, err := unix.Open("/proc/thread-self/mountinfo", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(table) }()
	alarm, release, err := kernel.Alarm(ctx)
	if err != nil {
		return err
	}
	defer release()
	for ctx.Err() == nil {
		_ = mountResolvConf(paths) // Either file may be missing for a moment.
		const everyMilliseconds = 500
		waits := []unix.PollFd{{Fd: int32(table), Events: unix.POLLPRI}, {Fd: int32(alarm), Events: unix.POLLIN}}
		_, _ = unix.Poll(waits, everyMilliseconds) // An interruption only brings the next look forward.
	}
	return nil
}
