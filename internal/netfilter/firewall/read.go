package firewall

import (
	"errors"
	"reflect"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/userdata"
	"github.com/google/nftables/xt"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"twill/svc"
)

// A shape is a table in the kernel, less its elements.
type shape struct {
	rules map[string][]string
	sets  map[string]*nftables.Set
}

// errMisshapen marks a table that only a fresh start can put right.
var errMisshapen = errors.New("it is not as twill writes it")

// sync queues what turns the table in the kernel, which may be nil, into that for the routes.
func (t *table) sync(conn *nftables.Conn, routes []*svc.Route, inKernel *nftables.Table) error {
	t.forget()
	t.holders, t.synced = map[element]int{}, true
	for _, s := range t.sets {
		s.uses = 0
	}
	want := map[*set][]element{}
	t.count(routes, +1, func(e element) { want[e.set] = append(want[e.set], e) })

	c := newChange()
	have, err := t.readShape(conn, inKernel)
	switch {
	case inKernel == nil:
	case errors.Is(err, errMisshapen), t.suspect:
		conn.DelTable(&t.Table)
	case err != nil:
		return err
	default:
		t.written = have.rules
		for name, found := range have.sets {
			s := t.onDemand(name, func(*set) {})
			s.present = true
			if want[s], err = compareElements(s, found, want[s], c); err != nil {
				return err
			}
		}
	}
	t.suspect = false
	for _, elements := range want {
		for _, e := range elements {
			c.put(e)
		}
	}
	return t.write(conn, c)
}

// compareElements notes what a set has too much of, and returns what it lacks.
func compareElements(s *set, found *nftables.Set, want []element, c change) ([]element, error) {
	if s.learned || s.uses == 0 && !s.pinned {
		return nil, nil
	}
	elements, err := readElements(found)
	if err != nil {
		return nil, err
	}
	have := make(map[string][]byte, len(elements))
	for _, e := range elements {
		have[string(e.Key)] = e.Val
	}
	missing := slices.DeleteFunc(want, func(e element) bool {
		value, ok := have[e.key]
		if ok = ok && string(value) == e.value; ok {
			delete(have, e.key)
		}
		return ok
	})
	for key := range have {
		c.take(s, []byte(key))
		if s.stale != nil {
			s.stale([]byte(key))
		}
	}
	return missing, nil
}

// readElements lists a set through a socket of its own that takes large messages. For each message
// the kernel walks the set from its start, so their number sets the cost.
func readElements(s *nftables.Set) ([]nftables.SetElement, error) {
	conn, err := nftables.New(nftables.WithSockOptions(lendLowNumber, takeLargeMessages))
	if err != nil {
		return nil, err
	}
	return conn.GetSetElements(s)
}

// takeLargeMessages reads one answer into a large buffer. The kernel sizes a socket's messages by
// the largest that it has been offered, and the library offers no more than each message needs.
func takeLargeMessages(conn *netlink.Conn) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	if _, err := conn.Send(netlink.Message{Header: netlink.Header{Type: netlink.Noop, Flags: netlink.Request | netlink.Acknowledge}}); err != nil {
		return err
	}
	var failure error
	err = raw.Read(func(fd uintptr) bool {
		_, failure = unix.Read(int(fd), make([]byte, 32<<10))
		return !errors.Is(failure, unix.EAGAIN)
	})
	return errors.Join(err, failure)
}

func (t *table) readShape(conn *nftables.Conn, inKernel *nftables.Table) (shape, error) {
	have := shape{map[string][]string{}, map[string]*nftables.Set{}}
	if inKernel == nil || inKernel.Flags != 0 {
		return have, errMisshapen
	}
	chains, err := conn.ListChainsOfTableFamily(t.Family)
	if err != nil {
		return have, err
	}
	for _, chain := range chains {
		if chain.Table.Name != t.Name {
			continue
		}
		if !slices.ContainsFunc(t.chains, func(c *nftables.Chain) bool { return sameChain(c, chain) }) {
			return have, errMisshapen
		}
		have.rules[chain.Name] = nil
		rules, err := conn.GetRules(&t.Table, chain)
		if err != nil {
			return have, err
		}
		for _, r := range rules {
			have.rules[chain.Name] = append(have.rules[chain.Name], commentOf(r))
		}
		if !t.ordered(chain.Name) {
			slices.Sort(have.rules[chain.Name])
		}
	}
	sets, err := conn.GetSets(&t.Table)
	for _, found := range sets {
		if s := t.sets[found.Name]; found.Anonymous || s != nil && (found.KeyType.Bytes != s.key.Bytes || found.IsMap != (s.data.Bytes > 0)) {
			return have, errMisshapen
		}
		have.sets[found.Name] = found
	}
	return have, err
}

func sameChain(a, b *nftables.Chain) bool {
	return a.Name == b.Name && a.Type == b.Type &&
		reflect.DeepEqual(a.Hooknum, b.Hooknum) && reflect.DeepEqual(a.Priority, b.Priority) && reflect.DeepEqual(a.Policy, b.Policy)
}

// commentOf also finds a comment that a trip through iptables-save has turned into a match.
func commentOf(r *nftables.Rule) string {
	for _, e := range r.Exprs {
		if m, ok := e.(*expr.Match); ok {
			if comment, ok := m.Info.(*xt.Comment); ok {
				return string(*comment)
			}
		}
	}
	comment, _ := userdata.GetString(r.UserData, userdata.TypeComment)
	return comment
}
