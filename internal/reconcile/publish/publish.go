// Package publish carries state from the one component that writes it to any number that read it.
//
// A reader is woken, and then looks: it sees the latest state, never a queue of old ones, so a slow reader
// holds up no writer. The writer keeps the Var or MapVar, and hands out the Value or Map inside it.
// All types are safe for concurrent use, and their zero values are ready.
package publish

import (
	"reflect"
	"sync"
)

// A Source is anything that can wake its readers.
type Source interface {
	// Notify has wake called after each change, in the writer's goroutine. It must not block.
	Notify(wake func())
}

// A Signal says that something has happened, and no more.
type Signal struct {
	mu      sync.Mutex
	readers []func()
}

// Notify implements Source.
func (s *Signal) Notify(wake func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.readers = append(s.readers, wake)
}

// Raise wakes every reader.
func (s *Signal) Raise() {
	s.mu.Lock()
	readers := s.readers
	s.mu.Unlock()
	for _, wake := range readers {
		wake()
	}
}

// A Value is the reader's side of a Var. No one changes what it holds.
type Value[T any] struct {
	changed Signal

	mu    sync.Mutex
	value T
	known bool
}

// Get returns the value, and whether there is one.
func (v *Value[T]) Get() (value T, known bool) {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.value, v.known
}

// Last returns the value, or the zero T if there is none.
func (v *Value[T]) Last() T {
	value, _ := v.Get()
	return value
}

// Notify implements Source.
func (v *Value[T]) Notify(wake func()) { v.changed.Notify(wake) }

func (v *Value[T]) store(value T, known bool) {
	v.mu.Lock()
	same := known == v.known && equal(v.value, value)
	v.value, v.known = value, known
	v.mu.Unlock()
	if !same {
		v.changed.Raise()
	}
}

// equal prefers a type's own method. One that points to something alive needs it.
func equal[T any](a, b T) bool {
	if own, ok := any(a).(interface{ Equal(T) bool }); ok {
		return own.Equal(b)
	}
	return reflect.DeepEqual(a, b)
}

// A Var is a Value, with the right to change it.
type Var[T any] struct{ Value[T] }

// Set wakes the readers, unless the value is as it was.
func (v *Var[T]) Set(value T) { v.store(value, true) }

// Withdraw leaves the readers without a value.
func (v *Var[T]) Withdraw() {
	var none T
	v.store(none, false)
}

// Constant returns a value that is known, and never changes.
func Constant[T any](value T) *Value[T] {
	v := new(Var[T])
	v.Set(value)
	return &v.Value
}

// Select returns a part of a value. Its readers are woken only when that part changes.
func Select[T, Part any](whole *Value[T], pick func(T) Part) *Value[Part] {
	var (
		mu   sync.Mutex
		part Var[Part]
	)
	follow := func() {
		mu.Lock()
		defer mu.Unlock()
		if value, known := whole.Get(); known {
			part.Set(pick(value))
		} else {
			part.Withdraw()
		}
	}
	whole.Notify(follow)
	follow()
	return &part.Value
}
