package policy

import (
	"maps"
	"net/netip"
	"reflect"
	"slices"

	"twill/internal/reconcile/publish"
)

// A Change is a step in what a compiler knows. The first one is from nothing. Extents are not looked at.
type Change struct {
	Policies   publish.Change[ID, *Policy]
	Pods       publish.Change[ID, *Pod]
	Namespaces publish.Change[string, Labels]
	Nodes      publish.Change[string, *Node]
	// Local holds the node's own pods, by any key. They alone get programs, and have addresses in its subnets.
	Local publish.Change[string, *Pod]
}

// A Ruleset is all or a part of what a node must enforce.
type Ruleset struct {
	Programs []*Program
	Members  []Member
}

// A Delta is what a change takes from a node's ruleset, and what it adds.
type Delta struct{ Gone, Come Ruleset }

// Empty reports whether it changes nothing.
func (d Delta) Empty() bool {
	return len(d.Gone.Programs)+len(d.Gone.Members)+len(d.Come.Programs)+len(d.Come.Members) == 0
}

// A Compiler works out a node's ruleset, in proportion to each change. Its result depends only on what it knows, and
// not on the order in which it learned that. It is for use by one goroutine.
type Compiler struct {
	directory
	policies map[ID]*Policy
	pods     map[ID]*Pod
	nodes    map[string]*Node
	locals   map[string]*local
	groups   map[string]*Group
	// delta gathers the result of the Apply that is running.
	delta Delta
}

// A local is a pod of the node's own.
type local struct {
	pod *Pod
	// subjectOf holds the policies that pick it.
	subjectOf map[ID]*Policy
	program   *Program
	// stale says that the program must be made again.
	stale bool
}

// NewCompiler returns one for the node with these subnets. With none, it serves only to judge and to select, and takes
// every address from Change.Pods.
func NewCompiler(subnets []netip.Prefix) *Compiler {
	return &Compiler{
		directory: newDirectory(subnets),
		policies:  map[ID]*Policy{},
		pods:      map[ID]*Pod{},
		nodes:     map[string]*Node{},
		locals:    map[string]*local{},
		groups:    map[string]*Group{},
	}
}

// Apply takes in a change.
func (c *Compiler) Apply(change Change) Delta {
	// moved holds the addresses whose groups may change, with the pod that each had before.
	moved := holders{}
	note := func(addr netip.Addr, from *Pod) {
		if _, noted := moved[addr]; !noted && len(c.groups) > 0 {
			moved[addr] = from
		}
	}
	swayed := map[string][]*Group{}
	each(change.Namespaces, func(name string, labels Labels) {
		if groups := c.setNamespace(name, labels); len(groups) > 0 {
			swayed[name] = groups
		}
	})
	each(change.Pods, func(id ID, pod *Pod) {
		c.replace(c.pods[id], pod, false, note)
		set(c.pods, id, pod)
	})
	each(change.Local, func(key string, pod *Pod) { c.setLocal(key, pod, note) })
	each(change.Nodes, func(name string, node *Node) { set(c.nodes, name, node) })
	each(change.Policies, c.setPolicy)

	for addr, from := range moved {
		c.regroup(addr, from, maps.Values(c.groups))
	}
	for name, groups := range swayed {
		for addr, pod := range c.byNamespace[name] {
			if _, done := moved[addr]; !done {
				c.regroup(addr, pod, slices.Values(groups))
			}
		}
	}
	if !change.Nodes.Empty() {
		for _, g := range c.groups {
			if g.nodes != nil {
				c.regroupNodes(g)
			}
		}
	}
	c.recompile()
	delta := c.delta
	c.delta = Delta{}
	return delta
}

// Ruleset returns the whole of it, which is the sum of all deltas.
func (c *Compiler) Ruleset() (all Ruleset) {
	size := 0
	for _, g := range c.groups {
		size += len(g.members)
	}
	all.Members = make([]Member, 0, size)
	for _, l := range c.locals {
		all.Programs = append(all.Programs, l.program)
	}
	for _, g := range c.groups {
		for entry := range g.members {
			all.Members = append(all.Members, Member{g, entry})
		}
	}
	return all
}

// each visits the entries that a change touches. One that is deleted has the zero value.
func each[K comparable, V any](change publish.Change[K, V], visit func(K, V)) {
	for _, key := range change.Deleted {
		if _, stays := change.Put[key]; !stays {
			visit(key, *new(V))
		}
	}
	for key, value := range change.Put {
		visit(key, value)
	}
}

func set[K comparable, V any](m map[K]*V, key K, value *V) {
	if value == nil {
		delete(m, key)
	} else {
		m[key] = value
	}
}

// setNamespace returns the groups that begin or cease to pick the namespace.
func (c *Compiler) setNamespace(name string, labels Labels) (swayed []*Group) {
	before := c.namespaces[name]
	if slices.Equal(before, labels) {
		return nil
	}
	if c.namespaces[name] = labels; len(labels) == 0 {
		delete(c.namespaces, name)
	}
	was, is := namespaceLabels{name, before}, namespaceLabels{name, labels}
	for _, g := range c.groups {
		if g.pods != nil && g.pods.Namespaces.Matches(was) != g.pods.Namespaces.Matches(is) {
			swayed = append(swayed, g)
		}
	}
	for _, l := range c.locals {
		if l.pod != nil && l.pod.Namespace == name {
			c.findPolicies(l)
		}
	}
	return swayed
}

// setLocal leaves a pod that has gone for recompile to remove.
func (c *Compiler) setLocal(key string, pod *Pod, moved func(netip.Addr, *Pod)) {
	l := c.locals[key]
	if l == nil {
		l = new(local)
		c.locals[key] = l
	}
	c.replace(l.pod, pod, true, moved)
	l.pod = pod
	c.findPolicies(l)
}

func (c *Compiler) findPolicies(l *local) {
	l.subjectOf, l.stale = c.policiesOf(l.pod), true
}

func (c *Compiler) policiesOf(pod *Pod) map[ID]*Policy {
	found := map[ID]*Policy{}
	for id, p := range c.policies {
		if c.picks(&p.Subject, pod) {
			found[id] = p
		}
	}
	return found
}

func (c *Compiler) setPolicy(id ID, p *Policy) {
	set(c.policies, id, p)
	for _, l := range c.locals {
		if p != nil && c.picks(&p.Subject, l.pod) {
			l.subjectOf[id], l.stale = p, true
		} else if l.subjectOf[id] != nil {
			delete(l.subjectOf, id)
			l.stale = true
		}
	}
}

// recompile makes the programs that are stale, and ends the groups that only their former selves used.
func (c *Compiler) recompile() {
	for key, l := range c.locals {
		if !l.stale {
			continue
		}
		old := l.program
		l.program, l.stale = c.compile(key, l), false
		if l.program == nil {
			delete(c.locals, key)
		}
		if reflect.DeepEqual(old, l.program) {
			l.program = old
			continue
		}
		if old != nil {
			c.delta.Gone.Programs = append(c.delta.Gone.Programs, old)
		}
		if l.program != nil {
			c.delta.Come.Programs = append(c.delta.Come.Programs, l.program)
		}
		for g := range l.program.groups() {
			g.uses++
		}
	}
	for _, old := range c.delta.Gone.Programs {
		for g := range old.groups() {
			if g.uses--; g.uses == 0 {
				c.dissolve(g)
			}
		}
	}
}

func (c *Compiler) compile(key string, l *local) *Program {
	if l.pod == nil {
		return nil
	}
	program := &Program{Key: key, Pod: l.pod}
	policies := slices.SortedFunc(maps.Values(l.subjectOf), compare)
	for _, d := range Directions {
		program.Stages[d] = c.stages(l.pod, policies, d)
	}
	return program
}
