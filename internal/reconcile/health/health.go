// Package health gathers what each part of a node says of itself, and decides whether the node is ready.
package health

import (
	"log/slog"
	"slices"
	"sync"
	"time"

	"twill/internal/reconcile/publish"
)

// A Spec describes a part. Several parts may share a name.
type Spec struct {
	Name string
	// Task, if set, keeps the node from being ready until the part has reported. It follows "the daemon is".
	Task string
	// Blocking keeps the node from being ready while the part has a problem.
	Blocking bool
}

// A Board holds the parts in the order in which they were added, which puts causes before their effects.
// It is safe for concurrent use.
type Board struct {
	log     *slog.Logger
	changed publish.Signal

	mu    sync.Mutex
	parts []*Part
}

// NewBoard returns a board without parts, which logs each problem once.
func NewBoard(log *slog.Logger) *Board { return &Board{log: log} }

// Notify has wake called whenever a part's report changes.
func (b *Board) Notify(wake func()) { b.changed.Notify(wake) }

// Add returns a new part, which has not reported yet.
func (b *Board) Add(spec Spec) *Part {
	b.mu.Lock()
	defer b.mu.Unlock()
	p := &Part{spec: spec, board: b}
	b.parts = append(b.parts, p)
	return p
}

// Warning returns a new part that never keeps the node from being ready.
func (b *Board) Warning(name string) *Part { return b.Add(Spec{Name: name}) }

// A Part is something of the node that can be well or unwell.
type Part struct {
	spec  Spec
	board *Board

	// The board's lock guards these.
	report report
	since  time.Time
}

type report struct {
	made    bool
	problem string
}

// Set reports a problem, or nil for none.
func (p *Part) Set(err error) {
	r := report{made: true}
	if err != nil {
		r.problem = err.Error()
	}
	p.store(r)
}

// Reset takes back the last report, for a part that waits for its inputs again.
func (p *Part) Reset() { p.store(report{}) }

func (p *Part) store(r report) {
	b := p.board
	b.mu.Lock()
	old := p.report
	if r != old {
		p.report, p.since = r, time.Now()
	}
	b.mu.Unlock()
	switch {
	case r == old:
		return
	case r.problem != "":
		b.log.Warn("problem", "part", p.spec.Name, "error", r.problem)
	case r.made && old.problem != "":
		b.log.Info("recovered", "part", p.spec.Name)
	}
	b.changed.Raise()
}

// FailingFor reports whether the part has had one and the same problem for at least some time.
func (p *Part) FailingFor(d time.Duration) bool {
	p.board.mu.Lock()
	defer p.board.mu.Unlock()
	return p.report.problem != "" && time.Since(p.since) >= d
}

// CausesReady reports whether the parts that were added before this one let the node be ready.
func (p *Part) CausesReady() bool {
	b := p.board
	b.mu.Lock()
	defer b.mu.Unlock()
	return obstacleAmong(b.parts[:slices.Index(b.parts, p)]) == nil
}

// An Obstacle is why a node is not ready.
type Obstacle struct {
	Reason string
	// Starting says that nothing is wrong, and that a part is still at its task.
	Starting bool
}

// Obstacle returns why pods cannot start, or nil.
func (b *Board) Obstacle() *Obstacle {
	b.mu.Lock()
	defer b.mu.Unlock()
	return obstacleAmong(b.parts)
}

func obstacleAmong(parts []*Part) *Obstacle {
	for _, p := range parts {
		if p.spec.Blocking && p.report.problem != "" {
			return &Obstacle{Reason: p.report.problem}
		}
	}
	for _, p := range parts {
		if p.spec.Task != "" && !p.report.made {
			return &Obstacle{Reason: "the daemon is " + p.spec.Task, Starting: true}
		}
	}
	return nil
}

// A Problem is what one part has reported.
type Problem struct {
	Part     string
	Message  string
	Blocking bool
}

// Problems lists what is wrong, what blocks first, and each message once.
func (b *Board) Problems() []Problem {
	b.mu.Lock()
	defer b.mu.Unlock()
	var all []Problem
	listed := map[string]bool{}
	for _, blocking := range []bool{true, false} {
		for _, p := range b.parts {
			if message := p.report.problem; p.spec.Blocking == blocking && message != "" && !listed[message] {
				listed[message] = true
				all = append(all, Problem{Part: p.spec.Name, Message: message, Blocking: blocking})
			}
		}
	}
	return all
}
