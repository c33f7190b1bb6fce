package firewall

import (
	"errors"
	"slices"

	"github.com/google/nftables"

	"twill/svc"
)

// elementsPerCall stays within the 14 bits in which the library numbers the elements of a call.
const elementsPerCall = 8192

// A change is the elements to take out of each set, and to put in.
type change struct {
	remove, add map[*set][]nftables.SetElement
}

func newChange() change {
	return change{map[*set][]nftables.SetElement{}, map[*set][]nftables.SetElement{}}
}

func (c change) put(e element) {
	n := nftables.SetElement{Key: []byte(e.key)}
	if e.value != "" {
		n.Val = []byte(e.value)
	}
	c.add[e.set] = append(c.add[e.set], n)
}

func (c change) take(s *set, key []byte) {
	c.remove[s] = append(c.remove[s], nftables.SetElement{Key: key})
}

// update queues what replaces the routes in gone by those in come.
func (t *table) update(conn *nftables.Conn, gone, come []*svc.Route) error {
	t.synced = false
	net := map[element]int{}
	t.count(gone, -1, func(e element) { net[e]-- })
	t.count(come, +1, func(e element) { net[e]++ })
	c := newChange()
	for e, sign := range net {
		if sign < 0 {
			c.take(e.set, []byte(e.key))
		} else if sign > 0 {
			c.put(e)
		}
	}
	return t.write(conn, c)
}

// write queues a change of elements, with the sets and rules that it brings or ends.
func (t *table) write(conn *nftables.Conn, c change) error {
	if !t.wanted() {
		if t.written != nil {
			conn.DelTable(&t.Table)
		}
		t.forget()
		return nil
	}
	if t.written == nil {
		conn.AddTable(&t.Table)
		t.written = map[string][]string{}
	}
	var ended []*set
	for name, s := range t.sets {
		if s.uses == 0 && !s.pinned {
			ended = append(ended, s)
			delete(t.sets, name)
		} else if err := t.writeSet(conn, s, c); err != nil {
			return err
		}
	}
	wanted := t.wantedRules()
	// A hook costs every packet time, so it exists only while it has a rule.
	needed := func(c *nftables.Chain) bool { return c.Hooknum == nil || len(wanted[c.Name]) > 0 }
	for _, chain := range t.chains {
		if _, exists := t.written[chain.Name]; !exists && needed(chain) {
			conn.AddChain(chain)
			t.written[chain.Name] = nil
		}
	}
	for _, chain := range t.chains {
		if _, exists := t.written[chain.Name]; exists && !needed(chain) {
			conn.DelChain(chain)
			delete(t.written, chain.Name)
		} else if err := t.writeChain(conn, chain, wanted[chain.Name]); err != nil {
			return err
		}
	}
	for _, s := range ended {
		if s.present {
			conn.DelSet(t.nftSet(s))
		}
	}
	return nil
}

// writeChain leaves the rules that stay in an unordered chain alone: writing one again would have
// the kernel check every element of its map.
func (t *table) writeChain(conn *nftables.Conn, chain *nftables.Chain, rules []rule) error {
	have, want := t.written[chain.Name], comments(rules)
	if slices.Equal(have, want) {
		return nil
	}
	t.written[chain.Name] = want
	if t.ordered(chain.Name) {
		conn.FlushChain(chain)
		have = nil
	}
	kept := 0
	for _, r := range rules {
		if _, found := slices.BinarySearch(have, r.comment); found {
			kept++
		} else {
			conn.AddRule(r.in(chain))
		}
	}
	if kept == len(have) {
		return nil
	}
	inKernel, err := conn.GetRules(&t.Table, chain)
	errs, seen := []error{err}, map[string]bool{}
	for _, r := range inKernel {
		comment := commentOf(r)
		if _, wanted := slices.BinarySearch(want, comment); !wanted || seen[comment] {
			errs = append(errs, conn.DelRule(&nftables.Rule{Table: &t.Table, Chain: chain, Handle: r.Handle}))
		}
		seen[comment] = true
	}
	return errors.Join(errs...)
}

func (t *table) writeSet(conn *nftables.Conn, s *set, c change) error {
	n := t.nftSet(s)
	if !s.present {
		if err := conn.AddSet(n, nil); err != nil {
			return err
		}
		s.present = true
	}
	// A map's value changes by a removal and an addition, in that order.
	for chunk := range slices.Chunk(c.remove[s], elementsPerCall) {
		if err := conn.SetDeleteElements(n, chunk); err != nil {
			return err
		}
	}
	for chunk := range slices.Chunk(c.add[s], elementsPerCall) {
		if err := conn.SetAddElements(n, chunk); err != nil {
			return err
		}
	}
	return nil
}

// forget notes that the kernel has nothing of the table.
func (t *table) forget() {
	t.written = nil
	for _, s := range t.sets {
		s.present = false
	}
}
