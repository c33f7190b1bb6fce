package firewall

import (
	"cmp"
	"fmt"
	"hash/fnv"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/userdata"

	"twill/svc"
)

// A table is the description of one nftables table, and the little that an update must remember.
type table struct {
	nftables.Table
	chains []*nftables.Chain
	// rules are always there.
	rules []rule
	// sets holds each set that is pinned or in use, by name.
	sets map[string]*set
	// content emits the elements that one route needs.
	content []func(r *svc.Route, emit func(element))

	// optional says that the table exists only while it has an element.
	optional bool
	// committed, if set, runs after each transaction.
	committed func(conn *nftables.Conn, gone, come []*svc.Route) error

	// written holds the comments of each chain's rules in the kernel, sorted unless the chain is
	// ordered. It is nil while the table is absent.
	written map[string][]string
	// suspect says that another program has written a rule, which may bear the comment of one of ours.
	suspect bool
	// synced says that the last transaction was a Sync, whose routes are all there are.
	synced bool
	// holders counts the routes that need each element of a shared set.
	holders map[element]int
}

// A set is an nftables set or map. Unless it is pinned, it exists only while it has an element.
type set struct {
	name      string
	key, data nftables.SetDatatype
	// rules come and go with the set.
	rules  []rule
	pinned bool
	// shared says that several routes may need the same element.
	shared bool
	// learned says that packets fill the set. An element with no key keeps it in use.
	learned bool
	// limit is how many elements they may make.
	limit uint32
	// stale, if set, hears of each key that a Sync removes.
	stale func(key []byte)

	uses    int
	present bool
}

type element struct {
	set        *set
	key, value string
}

// A rule's comment says what it is for, and ends in a hash of its expressions. The kernel does not
// give expressions back as they were written, so rules are compared by comment.
type rule struct {
	chain   string
	comment string
	exprs   []expr.Any
}

func newTable(name string) *table {
	return &table{Table: nftables.Table{Name: name, Family: nftables.TableFamilyINet}, sets: map[string]*set{}}
}

func (t *table) chain(names ...string) {
	for _, name := range names {
		t.chains = append(t.chains, &nftables.Chain{Name: name, Table: &t.Table})
	}
}

func (t *table) hook(name string, kind nftables.ChainType, hook *nftables.ChainHook, priority nftables.ChainPriority) {
	t.chains = append(t.chains, &nftables.Chain{
		Name: name, Table: &t.Table, Type: kind, Hooknum: hook, Priority: &priority, Policy: new(nftables.ChainPolicyAccept),
	})
}

func (t *table) rule(chain, purpose string, clauses ...clause) {
	t.rules = append(t.rules, newRule(chain, purpose, clauses...))
}

func newRule(chain, purpose string, clauses ...clause) rule {
	r, hash := rule{chain: chain, exprs: joined(clauses)}, fnv.New32a()
	for _, e := range r.exprs {
		data, _ := expr.Marshal(byte(nftables.TableFamilyINet), e) // Writing the rule reports any failure.
		hash.Write(data)
	}
	r.comment = fmt.Sprintf("%s #%08x", purpose, hash.Sum32())
	return r
}

func (r rule) in(c *nftables.Chain) *nftables.Rule {
	return &nftables.Rule{Table: c.Table, Chain: c, Exprs: r.exprs, UserData: userdata.AppendString(nil, userdata.TypeComment, r.comment)}
}

// pin adds a set that the table's own rules use.
func (t *table) pin(name string, key ...field) *set {
	s := &set{name: name, key: typeOf(key...), pinned: true}
	t.sets[name] = s
	return s
}

// onDemand returns the set with a name, and has define fill it in if it is new.
func (t *table) onDemand(name string, define func(*set)) *set {
	s := t.sets[name]
	if s == nil {
		s = &set{name: name}
		define(s)
		t.sets[name] = s
	}
	return s
}

func (t *table) nftSet(s *set) *nftables.Set {
	n := &nftables.Set{Table: &t.Table, Name: s.name, KeyType: s.key, DataType: s.data, IsMap: s.data.Bytes > 0}
	if s.learned {
		n.Dynamic, n.HasTimeout, n.Size = true, true, s.limit
	}
	return n
}

// count adds sign to the uses of all that the routes need, and reports each element that this
// brings into use or out of it.
func (t *table) count(routes []*svc.Route, sign int, flipped func(element)) {
	emit := func(e element) {
		e.set.uses += sign
		if e.set.shared {
			before := t.holders[e]
			if t.holders[e] += sign; t.holders[e] == 0 {
				delete(t.holders, e)
			} else if before != 0 {
				return
			}
		}
		if e.key != "" {
			flipped(e)
		}
	}
	for _, r := range routes {
		for _, content := range t.content {
			content(r, emit)
		}
	}
}

// wanted reports whether the table should exist.
func (t *table) wanted() bool {
	for _, s := range t.sets {
		if s.uses > 0 {
			return true
		}
	}
	return !t.optional
}

// wantedRules returns each chain's rules.
func (t *table) wantedRules() map[string][]rule {
	var brought []rule
	for _, s := range t.sets {
		if s.uses > 0 {
			brought = append(brought, s.rules...)
		}
	}
	slices.SortFunc(brought, func(a, b rule) int { return cmp.Compare(a.comment, b.comment) })
	byChain := map[string][]rule{}
	for _, r := range slices.Concat(t.rules, brought) {
		byChain[r.chain] = append(byChain[r.chain], r)
	}
	return byChain
}

// ordered reports whether a chain holds the table's own rules. Any other holds those that sets
// bring, of which a packet matches one at most.
func (t *table) ordered(chain string) bool {
	return slices.ContainsFunc(t.rules, func(r rule) bool { return r.chain == chain })
}

func comments(rules []rule) []string {
	texts := make([]string, len(rules))
	for i, r := range rules {
		texts[i] = r.comment
	}
	return texts
}
