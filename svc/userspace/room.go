package userspace

import (
	"container/list"
	"sync"
)

// A room bounds the UDP flows. Most are one request that is long answered, so a newcomer takes the
// place of the flow whose client has been silent for longest.
type room struct {
	size int

	mu sync.Mutex
	// seats holds the function that ends each flow, the last heard from first.
	seats list.List
}

func (r *room) enter(end func()) *list.Element {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.seats.Len() > 0 && r.seats.Len() >= r.size {
		r.seats.Remove(r.seats.Back()).(func())()
	}
	return r.seats.PushFront(end)
}

func (r *room) touch(seat *list.Element) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.seats.MoveToFront(seat)
}

func (r *room) leave(seat *list.Element) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.seats.Remove(seat)
}
