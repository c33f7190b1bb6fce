package publish

import (
	"maps"
	"slices"
	"sync"
)

// Extent says how much of the truth a Map holds.
type Extent uint8

// The extents.
const (
	// Unknown is a map that has not been filled yet.
	Unknown Extent = iota
	// Partial is one that may lack entries, since it comes from a saved file or from a read that failed.
	Partial
	// Complete is one that comes from a whole listing. Only then may a reader remove what the map lacks.
	Complete
)

// A Map is the reader's side of a MapVar. No one changes a value that it holds.
type Map[K comparable, V any] struct {
	changed Signal

	mu      sync.RWMutex
	items   map[K]V
	extent  Extent
	cursors []*Cursor[K, V]
}

// Notify implements Source.
func (m *Map[K, V]) Notify(wake func()) { m.changed.Notify(wake) }

// Get returns one entry, and whether the map has it.
func (m *Map[K, V]) Get(key K) (V, bool) {
	m.mu.RLock()
	defer m.mu.RUnlock()
	value, ok := m.items[key]
	return value, ok
}

// Len returns the number of entries.
func (m *Map[K, V]) Len() int {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return len(m.items)
}

// Extent returns how much of the truth the map holds.
func (m *Map[K, V]) Extent() Extent {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return m.extent
}

// All returns a copy of the entries.
func (m *Map[K, V]) All() map[K]V {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return maps.Clone(m.items)
}

// A Change is a step from one state of a Map to another.
type Change[K comparable, V any] struct {
	Put map[K]V
	// Deleted may name a key that the reader never saw. A key that Put has too is put.
	Deleted []K
	// Extent is the map's after the step.
	Extent Extent
}

// Empty reports whether the change touches no entry.
func (c Change[K, V]) Empty() bool { return len(c.Put)+len(c.Deleted) == 0 }

// A Cursor remembers which keys one reader has yet to see, so that it works in proportion to the change.
type Cursor[K comparable, V any] struct {
	*Map[K, V]
	unseen map[K]struct{}
}

// Follow returns a cursor that has seen nothing.
func (m *Map[K, V]) Follow() *Cursor[K, V] {
	m.mu.Lock()
	defer m.mu.Unlock()
	c := &Cursor[K, V]{Map: m, unseen: map[K]struct{}{}}
	for key := range m.items {
		c.unseen[key] = struct{}{}
	}
	m.cursors = append(m.cursors, c)
	return c
}

// Next returns what has changed since the last call.
func (c *Cursor[K, V]) Next() Change[K, V] {
	c.mu.Lock()
	defer c.mu.Unlock()
	change := Change[K, V]{Extent: c.extent}
	if len(c.unseen) == 0 {
		return change
	}
	change.Put = make(map[K]V, len(c.unseen))
	for key := range c.unseen {
		if value, ok := c.items[key]; ok {
			change.Put[key] = value
		} else {
			change.Deleted = append(change.Deleted, key)
		}
	}
	// A cleared map would stay as slow to walk as it once was large.
	c.unseen = map[K]struct{}{}
	return change
}

// A MapVar is a Map, with the right to change it.
type MapVar[K comparable, V any] struct{ Map[K, V] }

// Apply makes a change in one step. Entries that stay as they were wake no one.
func (m *MapVar[K, V]) Apply(c Change[K, V]) {
	m.mu.Lock()
	changed := m.applyLocked(c)
	m.mu.Unlock()
	if changed {
		m.changed.Raise()
	}
}

// Replace makes these the only entries.
func (m *MapVar[K, V]) Replace(items map[K]V, extent Extent) {
	m.mu.Lock()
	changed := m.applyLocked(Change[K, V]{Put: items, Deleted: slices.Collect(maps.Keys(m.items)), Extent: extent})
	m.mu.Unlock()
	if changed {
		m.changed.Raise()
	}
}

// Recall fills a map that is still unknown with saved entries, and makes it partial. Whether it comes before or after
// a listing in another goroutine, the listing stands.
func (m *MapVar[K, V]) Recall(saved map[K]V) {
	m.mu.Lock()
	changed := m.extent == Unknown && m.applyLocked(Change[K, V]{Put: saved, Extent: Partial})
	m.mu.Unlock()
	if changed {
		m.changed.Raise()
	}
}

func (m *MapVar[K, V]) applyLocked(c Change[K, V]) (changed bool) {
	if m.items == nil {
		m.items = make(map[K]V, len(c.Put))
	}
	touch := func(key K) {
		changed = true
		for _, cursor := range m.cursors {
			cursor.unseen[key] = struct{}{}
		}
	}
	for _, key := range c.Deleted {
		_, present := m.items[key]
		if _, stays := c.Put[key]; present && !stays {
			delete(m.items, key)
			touch(key)
		}
	}
	for key, value := range c.Put {
		if old, present := m.items[key]; !present || !equal(old, value) {
			m.items[key] = value
			touch(key)
		}
	}
	changed = changed || c.Extent != m.extent
	m.extent = c.Extent
	return changed
}
