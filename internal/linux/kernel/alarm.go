package kernel

import (
	"context"
	"encoding/binary"

	"golang.org/x/sys/unix"
)

// Alarm returns a descriptor that becomes readable when a context ends, for a thread that waits in poll
// itself. The caller must call release.
func Alarm(ctx context.Context) (fd int, release func(), err error) {
	if fd, err = unix.Eventfd(0, unix.EFD_CLOEXEC); err != nil {
		return 0, nil, err
	}
	rung := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		defer close(rung)
		_, _ = unix.Write(fd, binary.NativeEndian.AppendUint64(nil, 1)) // Only an overflow fails.
	})
	return fd, func() {
		if !stop() {
			<-rung
		}
		_ = unix.Close(fd)
	}, nil
}
