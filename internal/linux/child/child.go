// Package child runs a process in the calling one's stead.
package child

import (
	"errors"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"syscall"
)

// Run gives a process our standard streams, passes signals on to it, and returns its exit status
// as a shell would. It dies if we do.
func Run(process *exec.Cmd) (status int, err error) {
	// The signal that a parent's death sends belongs to the thread that started the child.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if process.SysProcAttr == nil {
		process.SysProcAttr = new(syscall.SysProcAttr)
	}
	process.SysProcAttr.Pdeathsig = syscall.SIGKILL
	process.Stdin, process.Stdout, process.Stderr = os.Stdin, os.Stdout, os.Stderr

	signals := make(chan os.Signal, 4)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT)
	defer signal.Stop(signals)
	if err := process.Start(); err != nil {
		return 0, err
	}
	done := make(chan error)
	go func() { done <- process.Wait() }()
	for {
		select {
		case s := <-signals:
			_ = process.Process.Signal(s) // It may just have ended.
		case err := <-done:
			if err != nil && !errors.As(err, new(*exec.ExitError)) {
				return 0, err
			}
			if ended := process.ProcessState.Sys().(syscall.WaitStatus); ended.Signaled() {
				return 128 + int(ended.Signal()), nil
			}
			return process.ProcessState.ExitCode(), nil
		}
	}
}
