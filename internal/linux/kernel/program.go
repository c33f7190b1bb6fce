package kernel

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"
)

// programTimeout keeps a program that waits on a lock from stalling a loop.
const programTimeout = 30 * time.Second

// hostRoot is where a container has the parts of its host that it needs.
const hostRoot = "/host"

// RunProgram runs one of the host's administration programs and returns its output. It serves the
// few things that have no netlink interface. A missing program gives exec.ErrNotFound.
func RunProgram(name string, args ...string) ([]byte, error) { return FeedProgram("", name, args...) }

// FeedProgram is RunProgram with an input.
func FeedProgram(input, name string, args ...string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(context.Background(), programTimeout)
	defer cancel()
	var stderr bytes.Buffer
	cmd := HostCommand(ctx, name, args...)
	cmd.Stdin, cmd.Stderr = strings.NewReader(input), &stderr
	out, err := cmd.Output()
	if err != nil && stderr.Len() > 0 {
		err = fmt.Errorf("%s: %w: %s", name, err, bytes.TrimSpace(stderr.Bytes()))
	}
	return out, err
}

// HostCommand finds a program also in the sbin folders, which many PATHs lack, and from inside a
// container, among the host's.
func HostCommand(ctx context.Context, name string, args ...string) *exec.Cmd {
	candidates := []string{name}
	if !filepath.IsAbs(name) {
		candidates = append(candidates, filepath.Join("/usr/sbin", name), filepath.Join("/sbin", name))
	}
	cmd := exec.CommandContext(ctx, name, args...)
	for _, path := range slices.Backward(candidates) {
		if _, err := os.Lstat(filepath.Join(hostRoot, path)); err == nil && filepath.IsAbs(path) {
			cmd = exec.CommandContext(ctx, path, args...)
			cmd.Err, cmd.Dir, cmd.SysProcAttr = nil, "/", &syscall.SysProcAttr{Chroot: hostRoot}
			break
		} else if _, err := exec.LookPath(path); err == nil {
			cmd = exec.CommandContext(ctx, path, args...)
		}
	}
	cmd.Env = append(cmd.Environ(), "PATH="+strings.TrimPrefix(os.Getenv("PATH")+":/usr/sbin:/sbin", ":"))
	return cmd
}
