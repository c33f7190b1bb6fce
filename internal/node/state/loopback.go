package state

import (
	"path/filepath"

	"twill/internal/linux/kernel"
	"twill/internal/node/layout"
	"twill/internal/node/statefile"
)

// LoopbackEverywhere lets packets from 127.0.0.1 leave by any link. A file in the state folder says that it was
// twill that turned it on.
const LoopbackEverywhere kernel.Sysctl = "net/ipv4/conf/all/route_localnet"

func loopbackNote(p layout.Paths) string { return filepath.Join(p.StateDir, "route_localnet") }

// OpenLoopback turns LoopbackEverywhere on.
func OpenLoopback(p layout.Paths) error {
	if on, err := LoopbackEverywhere.Get(); on != 0 || err != nil {
		return err
	}
	if _, err := statefile.Write(loopbackNote(p), nil, 0o600); err != nil {
		return err
	}
	_, err := LoopbackEverywhere.Set(1)
	return err
}

// CloseLoopback turns LoopbackEverywhere off, if twill turned it on.
func CloseLoopback(p layout.Paths) error {
	if !statefile.Exists(loopbackNote(p)) {
		return nil
	}
	if _, err := LoopbackEverywhere.Set(0); err != nil {
		return err
	}
	return statefile.Remove(loopbackNote(p))
}
