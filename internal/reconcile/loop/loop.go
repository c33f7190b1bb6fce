// Package loop schedules the work of a component: when it wakes, how it backs off, how much processor time it
// may take, when its repairs must wait, and how its health and its timings are told.
//
// A Loop compares what should be with what is, and applies the difference. A Task keeps something running.
package loop

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"twill/internal/reconcile/health"
	"twill/internal/reconcile/publish"
	"twill/internal/reconcile/repair"
	"twill/internal/reconcile/retry"
	"twill/internal/reconcile/wake"
)

// ErrWaiting says that a component lacks an input. That is no failure: it runs again when one changes.
var ErrWaiting = errors.New("the daemon is not ready for that yet; try again")

// retryRest is how many times longer than a failed Sync the pause after it is, at least.
const retryRest = 3

// An Outcome is what an Update has made of its inputs.
type Outcome uint8

// The outcomes.
const (
	// Unchanged says that there was nothing to do.
	Unchanged Outcome = iota
	// Applied says that the change is in force.
	Applied
	// NeedsSync says that the change takes a Sync. What that writes is no repair.
	NeedsSync
	// NeedsRepair says that someone else has changed what the component keeps.
	NeedsRepair
)

// Options describes a loop.
type Options struct {
	// Name labels the loop's metrics.
	Name string
	// Part, if set, reports the result of each Sync.
	Part *health.Part
	// Inputs wake the loop.
	Inputs []publish.Source

	// Update, if set, takes in what has changed among the inputs, at a cost in proportion to that change. It runs
	// first, and after each wake-up. If it fails, Sync follows. Without it, each wake-up is a Sync.
	Update func(context.Context) (Outcome, error)
	// Sync compares everything. It is tried again until it succeeds.
	Sync func(context.Context) error

	// Every, if set, is the time after which Sync runs again unasked, for what no event tells. It is stretched
	// to Stretch times as long as the last Sync took.
	Every   time.Duration
	Stretch int
	// Spacing is the least time between two Syncs, so that a burst of wake-ups costs a few. It is stretched to
	// Throttle times as long as the last Sync took.
	Spacing  time.Duration
	Throttle int
	// Repairs says that Sync puts right what others have changed, and must wait while an operator has paused that.
	Repairs bool
}

// A cause is why a Sync is owed. Of two, the later one in this list counts.
type cause uint8

const (
	none cause = iota
	// afterFailure repeats the last Sync, once the back-off is over.
	afterFailure
	// forRepair looks for what others have done.
	forRepair
	// forChange follows the inputs.
	forChange
)

// A Loop runs one component's Update and Sync, in one goroutine. Its methods may be called from any, unless
// they say otherwise.
type Loop struct {
	options Options
	env     *Env
	meter   Meter
	signal  wake.Signal
	// busy is full during a pass.
	busy chan struct{}

	// mu guards the requests that wait for the loop.
	mu              sync.Mutex
	wakeAt, checkAt alarm
	flushes         []chan<- error

	// All below belongs to the loop's goroutine.
	owed cause
	// repairing says that what the present Sync writes, the loop has written before.
	repairing bool
	failure   error
	backoff   retry.Backoff
	// spacedAt and retryAt are the earliest times for the next Sync, and for one that repeats a failure.
	spacedAt, retryAt time.Time
	periodic          alarm
	// heard is when the oldest change came that is not in force.
	heard   alarm
	waiting []chan<- error
}

// New returns a loop that does nothing until it is run.
func (e *Env) New(o Options) *Loop {
	l := &Loop{options: o, env: e, meter: noMeter{}, signal: wake.New(), busy: make(chan struct{}, 1)}
	if e.Meter != nil {
		l.meter = e.Meter(o.Name)
	}
	for _, input := range o.Inputs {
		input.Notify(l.Wake)
	}
	if o.Repairs {
		e.Repairs.Notify(l.signal.Raise)
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.loops = append(e.loops, l)
	return l
}

// Wake says that an input has changed.
func (l *Loop) Wake() { l.WakeIn(0) }

// WakeIn is Wake after some time. Of several requests, the earliest counts for all.
func (l *Loop) WakeIn(d time.Duration) { l.request(&l.wakeAt, d) }

// Recheck says that someone else may have changed what the component keeps.
func (l *Loop) Recheck() { l.RecheckIn(0) }

// RecheckIn is Recheck after some time. Of several requests, the earliest counts for all.
func (l *Loop) RecheckIn(d time.Duration) { l.request(&l.checkAt, d) }

func (l *Loop) request(a *alarm, d time.Duration) {
	l.mu.Lock()
	sooner := a.advance(time.Now().Add(d))
	l.mu.Unlock()
	if sooner {
		l.signal.Raise()
	}
}

// Flush returns once the loop has followed its inputs as they are now, with the reason if it could not.
func (l *Loop) Flush(ctx context.Context) error {
	done := make(chan error, 1)
	l.mu.Lock()
	l.flushes = append(l.flushes, done)
	l.mu.Unlock()
	l.signal.Raise()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Repairing reports whether the present Sync looks for what others have done. Only Sync may call it.
func (l *Loop) Repairing() bool { return l.repairing }

// Witness is the repair.Witness for what Sync writes. A repair that must wait is made when its time has come.
func (l *Loop) Witness(kind repair.Kind, name string) bool {
	if !l.repairing {
		l.env.Log.Info("set", "kind", kind, "object", name)
		return true
	}
	wait := l.env.Repairs.Ask(kind, name)
	if wait > 0 {
		l.RecheckIn(wait)
	}
	return wait == 0
}

// Run works until the context ends.
func (l *Loop) Run(ctx context.Context) error {
	l.Wake()
	timer := time.NewTimer(0)
	defer timer.Stop()
	for ctx.Err() == nil {
		l.busy <- struct{}{}
		l.pass(ctx)
		<-l.busy
		timer.Stop()
		if next := l.next(); next.set {
			timer.Reset(time.Until(next.at))
		}
		select {
		case <-ctx.Done():
		case <-l.signal:
		case <-timer.C:
		}
	}
	return nil
}

func (l *Loop) pass(ctx context.Context) {
	now := time.Now()
	l.mu.Lock()
	wokenAt := l.wakeAt.at
	woken, recheck := l.wakeAt.ring(now), l.checkAt.ring(now)
	flushes := l.flushes
	l.flushes = nil
	l.mu.Unlock()

	if woken {
		l.heard.advance(wokenAt)
	}
	if woken || len(flushes) > 0 {
		l.update(ctx)
	}
	if periodic := l.periodic.ring(now); periodic || recheck {
		l.owe(forRepair)
	}
	if at := l.syncTime(); at.ring(time.Now()) {
		l.sync(ctx)
	}
	l.waiting = append(l.waiting, flushes...)
	if l.owed != forChange {
		l.answer()
	}
}

func (l *Loop) owe(c cause) { l.owed = max(l.owed, c) }

func (l *Loop) update(ctx context.Context) {
	if l.options.Update == nil {
		l.owe(forChange)
		return
	}
	start := time.Now()
	outcome, err := l.options.Update(ctx)
	switch {
	case errors.Is(err, ErrWaiting):
		l.wait()
	case err != nil:
		l.meter.Passed(false, time.Since(start), err)
		if l.failure == nil {
			l.env.Log.Info("comparing afresh", "loop", l.options.Name, "cause", err)
			l.failure = err
		}
		l.owe(forRepair)
	case outcome == NeedsSync:
		l.owe(forChange)
	case outcome == NeedsRepair && l.owed != afterFailure:
		// A Sync that has failed keeps its back-off, or each change would cost another.
		l.owe(forRepair)
	case outcome == Applied:
		l.meter.Passed(false, time.Since(start), nil)
		l.applied()
	}
	if errors.Is(l.failure, ErrWaiting) && err == nil {
		l.failure = nil
	}
	if l.failure == nil && l.owed != forChange {
		l.heard = alarm{}
	}
}

func (l *Loop) sync(ctx context.Context) {
	if l.owed != afterFailure {
		l.repairing = l.owed == forRepair
	}
	start := time.Now()
	err := l.options.Sync(ctx)
	if ctx.Err() != nil {
		return
	}
	if errors.Is(err, ErrWaiting) {
		l.wait()
		return
	}
	o, now := l.options, time.Now()
	took := now.Sub(start)
	l.meter.Passed(true, took, err)
	l.owed, l.failure = none, err
	l.spacedAt = now.Add(max(o.Spacing, time.Duration(o.Throttle)*took))
	if o.Every > 0 {
		l.periodic = alarmAt(now.Add(max(o.Every, time.Duration(o.Stretch)*took)))
	}
	if err == nil {
		l.backoff = retry.Backoff{}
		l.applied()
	} else {
		l.owed = afterFailure
		l.retryAt = now.Add(max(l.backoff.Next(0), retryRest*took))
	}
	if o.Part != nil {
		o.Part.Set(err)
	}
}

// wait leaves the loop idle until it is woken.
func (l *Loop) wait() {
	l.owed, l.failure = none, ErrWaiting
	l.periodic, l.heard = alarm{}, alarm{}
	if l.options.Part != nil {
		l.options.Part.Reset()
	}
}

func (l *Loop) applied() {
	if l.heard.set && l.options.Update != nil {
		l.meter.Applied(time.Since(l.heard.at))
	}
	l.heard = alarm{}
}

func (l *Loop) pausedFor() time.Duration {
	if !l.options.Repairs || l.owed == forChange {
		return 0
	}
	return l.env.Repairs.PausedFor()
}

// syncTime returns when the Sync that is owed may start.
func (l *Loop) syncTime() alarm {
	if l.owed == none {
		return alarm{}
	}
	wait := max(time.Until(l.spacedAt), l.pausedFor())
	if l.owed == afterFailure {
		wait = max(wait, time.Until(l.retryAt))
	}
	return alarmAt(time.Now().Add(wait))
}

func (l *Loop) next() alarm {
	l.mu.Lock()
	defer l.mu.Unlock()
	return earliest(l.wakeAt, l.checkAt, l.periodic, l.syncTime())
}

func (l *Loop) answer() {
	var paused error
	if l.failure != nil && l.pausedFor() > 0 {
		paused = fmt.Errorf("%w; that needs a repair, and repairs are paused; end that with `twill pause --for 0`", l.failure)
	}
	for _, done := range l.waiting {
		done <- cmp.Or(paused, l.failure)
	}
	l.waiting = nil
}
