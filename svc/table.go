package svc

import (
	"cmp"
	"slices"
	"time"
)

// A Table settles which of the routes that services and pods ask for are in force, and tracks what
// has changed. Each step costs time in proportion to the routes of one owner.
type Table struct {
	owners map[ID]*owner
	// claims holds every route that is asked for at a frontend. The first is in force.
	claims map[Frontend][]*Route
	// before holds what was in force, or nil, at each frontend touched since Changes.
	before map[Frontend]*Route
	// contested holds the frontends that have more than one claim.
	contested map[Frontend]bool
}

type owner struct {
	since  time.Time
	routes []*Route
}

// NewTable returns a table without routes.
func NewTable() *Table {
	return &Table{map[ID]*owner{}, map[Frontend][]*Route{}, map[Frontend]*Route{}, map[Frontend]bool{}}
}

// Set replaces the routes that one owner asks for. Of two owners that ask for one frontend, the
// one that has existed for longer has it; of one owner's routes, the first.
func (t *Table) Set(id ID, since time.Time, routes []*Route) {
	t.Remove(id)
	if len(routes) == 0 {
		return
	}
	t.owners[id] = &owner{since, routes}
	for _, r := range routes {
		t.change(r.Frontend, func(claims []*Route) []*Route {
			at, found := slices.BinarySearchFunc(claims, r, t.seniority)
			if found {
				return claims
			}
			return slices.Insert(claims, at, r)
		})
	}
}

// Remove withdraws all that one owner asks for.
func (t *Table) Remove(id ID) {
	old := t.owners[id]
	if old == nil {
		return
	}
	for _, r := range old.routes {
		t.change(r.Frontend, func(claims []*Route) []*Route {
			return slices.DeleteFunc(claims, func(c *Route) bool { return c.Owner == id })
		})
	}
	delete(t.owners, id)
}

func (t *Table) seniority(a, b *Route) int {
	return cmp.Or(t.owners[a.Owner].since.Compare(t.owners[b.Owner].since), cmp.Compare(a.Owner, b.Owner))
}

func (t *Table) change(f Frontend, edit func([]*Route) []*Route) {
	if _, touched := t.before[f]; !touched {
		t.before[f] = t.Lookup(f)
	}
	claims := edit(t.claims[f])
	if t.claims[f] = claims; len(claims) == 0 {
		delete(t.claims, f)
	}
	if delete(t.contested, f); len(claims) > 1 {
		t.contested[f] = true
	}
}

// Lookup returns the route in force at a frontend, or nil.
func (t *Table) Lookup(f Frontend) *Route {
	if claims := t.claims[f]; len(claims) > 0 {
		return claims[0]
	}
	return nil
}

// Claims returns the routes that one owner asks for, whether or not they are in force.
func (t *Table) Claims(id ID) []*Route {
	if o := t.owners[id]; o != nil {
		return o.routes
	}
	return nil
}

// Len returns how many routes are in force.
func (t *Table) Len() int { return len(t.claims) }

// Routes returns every route in force, in no order.
func (t *Table) Routes() []*Route {
	routes := make([]*Route, 0, len(t.claims))
	for _, claims := range t.claims {
		routes = append(routes, claims[0])
	}
	return routes
}

// Changes returns the routes that have left and entered force since it was last called.
func (t *Table) Changes() (gone, come []*Route) {
	for f, was := range t.before {
		is := t.Lookup(f)
		if was != nil && is != nil && was.Equal(is) {
			continue
		}
		if was != nil {
			gone = append(gone, was)
		}
		if is != nil {
			come = append(come, is)
		}
	}
	t.before = map[Frontend]*Route{} // A cleared map would stay as slow to walk as it once was large.
	return gone, come
}

// A Clash is a route that is not in force, with the one that is.
type Clash struct{ Loser, Holder *Route }

// Clashes returns every route that is not in force, by frontend.
func (t *Table) Clashes() []Clash {
	var clashes []Clash
	for f := range t.contested {
		for _, loser := range t.claims[f][1:] {
			clashes = append(clashes, Clash{loser, t.claims[f][0]})
		}
	}
	slices.SortStableFunc(clashes, func(a, b Clash) int { return a.Loser.Frontend.Compare(b.Loser.Frontend) })
	return clashes
}
