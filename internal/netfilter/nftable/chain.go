package nftable

import (
	"encoding/binary"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// A Chain is one that exists only while an item needs it. Its rules never change, so its name must stand for them.
type Chain struct {
	Name  string
	Rules []Rule
	// Needs holds what the rules refer to, apart from what the table always has.
	Needs []Element

	uses int
	// written says that the kernel has it with these rules.
	written bool
}

// ChainOnDemand returns the chain with a name, and has define fill it in if it is new.
func (t *Table[T]) ChainOnDemand(name string, define func(*Chain)) *Chain {
	c := t.brought[name]
	if c == nil {
		c = &Chain{Name: name}
		define(c)
		t.brought[name] = c
	}
	return c
}

// bring queues the chains that have come into use, with the sets that are new.
//
// In a table that packets already cross, they get a transaction of their own. The kernel picks a generation of the rules
// once for each packet, but reads elements as they now are. So a packet that a change overtakes could follow a new
// element of a verdict map to a chain which, in its generation, is still empty.
func (t *Table[T]) bring(b *batch, c change, live bool) error {
	var fresh []*Chain
	for name, chain := range t.brought {
		if chain.uses == 0 {
			delete(t.brought, name)
			t.ended = append(t.ended, name)
		} else if !chain.written {
			fresh = append(fresh, chain)
		}
	}
	if len(fresh) == 0 {
		return nil
	}
	for _, chain := range fresh {
		if _, exists := t.written[chain.Name]; !exists {
			b.AddChain(t.chainNamed(chain.Name))
			t.written[chain.Name] = nil
		}
	}
	for _, s := range t.sets {
		if s.wanted() && !s.present {
			if err := t.writeSet(b, s, c); err != nil {
				return err
			}
			delete(c.add, s)
			delete(c.remove, s)
		}
	}
	for _, chain := range fresh {
		if err := t.writeChain(b, t.chainNamed(chain.Name), chain.Rules); err != nil {
			return err
		}
		chain.written = true
	}
	if live {
		return b.commit()
	}
	return nil
}

// removeEnded queues the removal of the chains that nothing needs. All are emptied first, since one may lead to another.
func (t *Table[T]) removeEnded(b *batch) {
	slices.Sort(t.ended)
	present := slices.DeleteFunc(slices.Compact(t.ended), func(name string) bool {
		_, exists := t.written[name]
		return !exists
	})
	for _, name := range present {
		b.FlushChain(t.chainNamed(name))
	}
	for _, name := range present {
		b.DelChain(t.chainNamed(name))
		delete(t.written, name)
	}
	t.ended = nil
}

func (t *Table[T]) chainNamed(name string) *nftables.Chain {
	return &nftables.Chain{Name: name, Table: t.table}
}

// The values of a verdict map are the names of the chains to go to, and this one, which no chain has.
const returnValue = "return"

// GoingTo returns an element of a verdict map that goes to a chain, or returns if that is nil.
func (s *Set) GoingTo(key string, c *Chain) Element {
	if c == nil {
		return Element{Set: s, Key: key, Value: returnValue}
	}
	return Element{Set: s, Key: key, Value: c.Name, Chain: c}
}

func (s *Set) hasVerdicts() bool { return s.Data.Name == nftables.TypeVerdict.Name }

func verdictOf(value string) *expr.Verdict {
	if value == returnValue {
		return &expr.Verdict{Kind: expr.VerdictReturn}
	}
	return &expr.Verdict{Kind: expr.VerdictGoto, Chain: value}
}

// valueOfVerdict reads the attributes that the library leaves in an element. It returns nil for a verdict that
// GoingTo does not make.
func valueOfVerdict(data []byte) []byte {
	attributes, err := netlink.NewAttributeDecoder(data)
	if err != nil {
		return nil
	}
	attributes.ByteOrder = binary.BigEndian
	var verdict expr.Verdict
	for attributes.Next() {
		switch attributes.Type() {
		case unix.NFTA_VERDICT_CODE:
			verdict.Kind = expr.VerdictKind(attributes.Int32())
		case unix.NFTA_VERDICT_CHAIN:
			verdict.Chain = attributes.String()
		}
	}
	switch verdict.Kind {
	case expr.VerdictReturn:
		return []byte(returnValue)
	case expr.VerdictGoto:
		return []byte(verdict.Chain)
	default:
		return nil
	}
}
