package kernel

import (
	"bytes"
	"context"
	"fmt"
	"os/exec"
	"path/filepath"
	"time"
)

// programTimeout keeps a program that waits on a lock from stalling a loop.
const programTimeout = 30 * time.Second

// RunProgram runs one of the host's administration programs and returns its output. It serves the
// few things that have no netlink interface. A missing program gives exec.ErrNotFound.
func RunProgram(name string, args ...string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(context.Background(), programTimeout)
	defer cancel()
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, findProgram(name), args...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil && stderr.Len() > 0 {
		err = fmt.Errorf("%s: %w: %s", name, err, bytes.TrimSpace(stderr.Bytes()))
	}
	return out, err
}

// findProgram also looks in the sbin folders, which many PATHs lack.
func findProgram(name string) string {
	for _, candidate := range []string{name, filepath.Join("/usr/sbin", name), filepath.Join("/sbin", name)} {
		if path, err := exec.LookPath(candidate); err == nil {
			return path
		}
	}
	return name
}

// LoadModule loads a kernel module that the kernel does not load on demand.
func LoadModule(name string) error {
	if _, err := RunProgram("modprobe", name); err != nil {
		return fmt.Errorf("load the %s module: %w; on the host, run: modprobe %s", name, err, name)
	}
	return nil
}
