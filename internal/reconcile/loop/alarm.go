package loop

import "time"

// An alarm is a time at which something is due. The zero value is not set.
type alarm struct {
	at  time.Time
	set bool
}

func alarmAt(t time.Time) alarm { return alarm{at: t, set: true} }

// advance sets the alarm, unless it is set for an earlier time already.
func (a *alarm) advance(t time.Time) (moved bool) {
	if a.set && !t.Before(a.at) {
		return false
	}
	*a = alarmAt(t)
	return true
}

// ring reports whether the time has come, and if so clears the alarm.
func (a *alarm) ring(now time.Time) bool {
	if !a.set || a.at.After(now) {
		return false
	}
	*a = alarm{}
	return true
}

func earliest(all ...alarm) (first alarm) {
	for _, a := range all {
		if a.set {
			first.advance(a.at)
		}
	}
	return first
}
