package bringup

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	"twill/internal/control/cluster"
)

// superviseServer does for a node in the foreground what systemd does for the server's unit. The server has a process
// of its own, since etcd ends its process when it cannot write, and the daemon must outlast that.
func (n *Node) superviseServer(ctx context.Context) error {
	// The signal that a parent's death sends belongs to the thread that started the child.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	for {
		err := n.serverCommand(ctx).Run()
		const stoppedForGood = 2
		if ctx.Err() != nil {
			return nil
		}
		if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.ExitCode() == stoppedForGood {
			n.Log.Warn("the server has stopped for good")
			return nil
		}
		n.Log.Warn("the server has ended, and is started again", "error", err)
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(time.Second):
		}
	}
}

func (n *Node) serverCommand(ctx context.Context) *exec.Cmd {
	// This is the running program, also after an upgrade has replaced its file.
	cmd := exec.CommandContext(ctx, "/proc/self/exe", "server", "--state-dir", n.Paths.StateDir)
	cmd.Args[0] = os.Args[0]
	// Only the daemon speaks to a service manager that has started both.
	cmd.Env = slices.DeleteFunc(os.Environ(), func(pair string) bool {
		return strings.HasPrefix(pair, "NOTIFY_SOCKET=") || strings.HasPrefix(pair, "WATCHDOG_")
	})
	cmd.Stderr = os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	cmd.WaitDelay = time.Minute
	return cmd
}

// awaitServer gives the server a moment to listen. The daemon does without it, but would report it as missing.
func awaitServer(ctx context.Context, seat cluster.Seat) {
	ctx, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	for ; ctx.Err() == nil; time.Sleep(20 * time.Millisecond) {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", netip.AddrPortFrom(seat.ListenAddr(), cluster.ControlPort).String())
		if err == nil {
			_ = conn.Close() // Nothing was written.
			return
		}
	}
}
