package firewall

import (
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"twill/internal/netfilter/nftable"
)

// choices are the maps in which packets note each client's endpoint, for one family.
//
// nft 1.0.6 aborts on loading a rule that adds a key or a value of more than 16 bytes to a map. So in IPv6 the
// endpoint's address and port have a map each, and a client is known by the last 96 bits of its address. Two clients
// that differ only in the first 32 share their endpoint.
type choices struct {
	key   []nftable.Field
	parts []choicePart
}

// A choicePart is a map, with what it holds of the endpoint.
type choicePart struct {
	set  *nftable.Set
	data []nftable.Field
}

// Where the IPv6 header has the end of the source address.
const clientOffset6, clientLength6 = 12, 12

// poolNumber is where a new connection carries that of its pool.
func poolNumber() nftable.Field { return nftable.Meta(nftables.TypeClassID, expr.MetaKeyPRIORITY) }

func choicesOf(t *table, family family) choices {
	c := choices{key: []nftable.Field{family.Saddr, poolNumber()}}
	add := func(name string, data []nftable.Field, define func(*nftable.Set)) *nftable.Set {
		set := t.OnDemand(name, func(s *nftable.Set) {
			s.Key, s.Data, s.Learned = nftable.TypeOf(c.key...), nftable.TypeOf(data...), maxLearned
			define(s)
		})
		c.parts = append(c.parts, choicePart{set, data})
		return set
	}
	bringHooks := func(s *nftable.Set) {
		for _, hook := range []string{"remember-prerouting", "remember-output"} {
			s.Rules = append(s.Rules, nftable.NewRule(hook, "a new connection may carry a pool's number",
				nftable.IsNew(), family.Only(), nftable.Jump("remember")))
		}
	}
	if family.network.Addr().Is4() {
		add("chosen4", family.endpoint(), bringHooks)
		return c
	}
	kind := nftables.TypeInteger
	kind.Bytes = clientLength6
	c.key[0] = nftable.Payload(kind, expr.PayloadBaseNetworkHeader, clientOffset6)
	declare := func(s *nftable.Set, data nftable.Term, valueOffset int) {
		key := nftable.Concat(nftable.BytesTerm(clientOffset6, clientLength6), nftable.PriorityTerm)
		s.Declaration = nftable.Declare(key, data)
		s.Former, s.Convert = "chosen6", func(key, value []byte) ([]byte, []byte) {
			const formerLength = 20 // An address and a word, in the key as in the value.
			if len(key) != formerLength || len(value) != formerLength {
				return nil, nil
			}
			return key[formerLength-s.Key.Bytes:], value[valueOffset:][:s.Data.Bytes]
		}
	}
	addresses := add("chosen6-address", []nftable.Field{family.Daddr}, func(s *nftable.Set) {
		declare(s, nftable.Daddr6Term, 0)
		bringHooks(s)
	})
	addresses.Rest = add("chosen6-port", []nftable.Field{nftable.Dport()}, func(s *nftable.Set) {
		declare(s, nftable.DportTerm, int(family.Daddr.Kind.Bytes))
		s.IsRest = true
	})
	return c
}

// recall is the client's endpoint. A rule that reads it goes no further for a client that has none.
func (c choices) recall() nftable.Field {
	first := c.parts[0].set.Lookup(c.key...)
	if len(c.parts) == 1 {
		return first
	}
	return nftable.Pair(first, c.parts[1].set.Lookup(c.key...))
}

// remember notes the packet's destination as the client's endpoint.
func (c choices) remember(timeout time.Duration) (all nftable.Clause) {
	for _, part := range c.parts {
		key, dataRegister := nftable.Load(nftable.FirstRegister, c.key...)
		data, _ := nftable.Load(dataRegister, part.data...)
		all = nftable.Join(all, key, data, nftable.Clause{&expr.Dynset{
			Operation:  unix.NFT_DYNSET_OP_UPDATE,
			SetName:    part.set.Name,
			SrcRegKey:  nftable.FirstRegister,
			SrcRegData: dataRegister,
			Timeout:    timeout,
		}})
	}
	return all
}
