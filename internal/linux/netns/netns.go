// Package netns makes network namespaces that have no name in the file system, so that they end
// with the last process in them, however that ends.
package netns

import (
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"

	"twill/internal/linux/kernel"
)

const threadNamespace = "/proc/thread-self/ns/net"

// A Namespace is a network namespace that this process holds open.
type Namespace struct{ file *os.File }

// New makes a namespace whose loopback device is up.
func New() (*Namespace, error) {
	n := new(Namespace)
	err := onOwnThread(func() error { return unix.Unshare(unix.CLONE_NEWNET) }, func() (err error) {
		if n.file, err = os.Open(threadNamespace); err != nil {
			return err
		}
		return kernel.RaiseLoopback()
	})
	if err != nil {
		return nil, fmt.Errorf("make a network namespace: %w", err)
	}
	return n, nil
}

// Of returns the namespace of a process.
func Of(pid int) (*Namespace, error) {
	file, err := os.Open(fmt.Sprintf("/proc/%d/ns/net", pid))
	return &Namespace{file}, err
}

// Path returns the name by which other processes can open the namespace.
func (n *Namespace) Path() string { return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), n.Fd()) }

// Fd returns the namespace's descriptor.
func (n *Namespace) Fd() int { return int(n.file.Fd()) }

// Do calls f on a thread that is in the namespace. The sockets that f opens and the processes that
// it starts stay in it; the goroutines that it starts do not.
func (n *Namespace) Do(f func() error) error {
	return onOwnThread(func() error { return unix.Setns(n.Fd(), unix.CLONE_NEWNET) }, f)
}

// Close lets go of the namespace.
func (n *Namespace) Close() error { return n.file.Close() }

func onOwnThread(enter, f func() error) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		home, err := os.Open(threadNamespace)
		if err != nil {
			done <- err
			return
		}
		// Deferred, since a test's f may end the goroutine. A thread that cannot go home stays
		// locked, and ends with it.
		defer func() {
			if unix.Setns(int(home.Fd()), unix.CLONE_NEWNET) == nil {
				runtime.UnlockOSThread()
			}
			_ = home.Close()
			done <- err
		}()
		if err = enter(); err == nil {
			err = f()
		}
	}()
	return <-done
}

// Visit is Do for the namespace that a file names.
func Visit(path string, f func() error) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	return (&Namespace{file}).Do(f)
}
