// Package plan compares what is with what should be.
package plan

import "errors"

// A Plan is the steps from one keyed state to another.
type Plan[K, V comparable] struct {
	// Put holds the entries to add or replace, with their new values.
	Put map[K]V
	// Delete holds the entries to remove, with their old values.
	Delete map[K]V
}

// Diff returns the plan that turns have into want.
func Diff[K, V comparable](have, want map[K]V) Plan[K, V] {
	p := Plan[K, V]{Put: map[K]V{}, Delete: map[K]V{}}
	for key, value := range want {
		if old, ok := have[key]; !ok || old != value {
			p.Put[key] = value
		}
	}
	for key, old := range have {
		if _, ok := want[key]; !ok {
			p.Delete[key] = old
		}
	}
	return p
}

// Empty reports whether the plan has no steps.
func (p Plan[K, V]) Empty() bool { return len(p.Put) == 0 && len(p.Delete) == 0 }

// Each attempts step for every entry and joins the failures.
func Each[K, V comparable](entries map[K]V, step func(K, V) error) error {
	var errs []error
	for key, value := range entries {
		errs = append(errs, step(key, value))
	}
	return errors.Join(errs...)
}
