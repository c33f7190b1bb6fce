// Package child runs a process in the calling one's stead.
package child

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"sync"
	"syscall"
)

// Run gives a process our standard streams, passes signals on to it, and returns its exit status
// as a shell would. It dies if we do.
func Run(process *exec.Cmd) (status int, err error) { return RunGently(process, nil) }

// RunGently is Run, but holds the first SIGTERM back until prepare has returned. Any further signal goes on at once.
// prepare's context ends with the process.
func RunGently(process *exec.Cmd, prepare func(context.Context)) (status int, err error) {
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
	var preparing sync.WaitGroup
	defer preparing.Wait()
	holding, release := context.WithCancel(context.Background())
	defer release()
	holdNext := prepare != nil
	for {
		select {
		case s := <-signals:
			if s == syscall.SIGTERM && holdNext {
				holdNext = false
				preparing.Go(func() {
					prepare(holding)
					pass(process, s)
				})
			} else {
				pass(process, s)
			}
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

func pass(process *exec.Cmd, s os.Signal) {
	_ = process.Process.Signal(s) // It may just have ended.
}
