package kernel

import (
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"
)

// ChecksumOffload reports whether a link leaves the checksums of what it sends to the card.
func ChecksumOffload(name string) (bool, error) {
	value, err := ethtool(name, unix.ETHTOOL_GTXCSUM, 0)
	return value != 0, err
}

// SetChecksumOffload does what `ethtool -K NAME tx on` or `off` does.
func SetChecksumOffload(name string, on bool) error {
	_, err := ethtool(name, unix.ETHTOOL_STXCSUM, map[bool]uint32{true: 1}[on])
	return err
}

func ethtool(name string, command, value uint32) (uint32, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	defer func() { _ = unix.Close(fd) }()
	// These are struct ethtool_value, and struct ifreq with a pointer in its union.
	data := &struct{ command, value uint32 }{command, value}
	request := struct {
		name [unix.IFNAMSIZ]byte
		data unsafe.Pointer
		_    [16]byte
	}{data: unsafe.Pointer(data)}
	copy(request.name[:unix.IFNAMSIZ-1], name)
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.SIOCETHTOOL, uintptr(unsafe.Pointer(&request))); errno != 0 {
		return 0, fmt.Errorf("the checksum offload of %s: %w", name, errno)
	}
	return data.value, nil
}
