// Package watchdog tells systemd that a process has started, and that it is still at work.
package watchdog

import (
	"context"
	"time"

	systemd "github.com/coreos/go-systemd/v22/daemon"
)

// A Supervisor is systemd, if it started the process. The zero value stands for none, for a part
// that shares its process with the one that speaks.
type Supervisor bool

// Systemd is whatever the process's environment names.
const Systemd Supervisor = true

// Ready ends the unit's start.
func (s Supervisor) Ready() { s.say(systemd.SdNotifyReady) }

func (s Supervisor) say(word string) {
	if s {
		_, _ = systemd.SdNotify(false, word) // If systemd does not hear, it says so itself.
	}
}

// Watch keeps the unit's watchdog quiet for as long as alive succeeds. It returns when the context
// ends, or at once if there is no watchdog.
func (s Supervisor) Watch(ctx context.Context, alive func(context.Context) error) {
	limit, _ := systemd.SdWatchdogEnabled(false)
	if !s || limit == 0 {
		return
	}
	ticker := time.NewTicker(limit / 4)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
			if alive(ctx) == nil {
				s.say(systemd.SdNotifyWatchdog)
			}
		}
	}
}
