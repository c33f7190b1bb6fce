package firewall

import (
	"fmt"
	"slices"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// ourComment starts the comment of each rule that we put in another program's chain.
const ourComment = "twill:"

// OpenForwarding lets pod and service traffic through every foreign forward chain whose policy
// drops, as Docker's does, or with open false takes those rules out. An accept in our own table
// would not do, since each table judges a packet anew. The rules stay behind the chain's own, and
// use only what iptables-nft can read back.
func (f *Firewall) OpenForwarding(open bool) error {
	chains, err := f.foreignChains(nftables.ChainHookForward)
	if err != nil {
		return err
	}
	for _, chain := range chains {
		rules, err := f.conn.GetRules(chain.Table, chain)
		if err != nil {
			return fmt.Errorf("read chain %q of table %q: %w", chain.Name, chain.Table.Name, err)
		}
		var want []rule
		if open && drops(chain) {
			want = f.forwardRules(chain.Table.Family)
		}
		ours := slices.DeleteFunc(slices.Clone(rules), func(r *nftables.Rule) bool { return !strings.HasPrefix(commentOf(r), ourComment) })
		if len(ours) == len(want) && slices.EqualFunc(rules[len(rules)-len(ours):], want, func(r *nftables.Rule, w rule) bool { return commentOf(r) == w.comment }) {
			continue
		}
		for _, r := range ours {
			if err := f.conn.DelRule(&nftables.Rule{Table: chain.Table, Chain: chain, Handle: r.Handle}); err != nil {
				return err
			}
		}
		for _, r := range want {
			f.conn.AddRule(r.in(chain))
		}
		if err := f.conn.Flush(); err != nil {
			return fmt.Errorf("let pod traffic through chain %q of table %q: %w; allow it there yourself, and pass --iptables-forward-rules=false",
				chain.Name, chain.Table.Name, err)
		}
	}
	return nil
}

func (f *Firewall) forwardRules(of nftables.TableFamily) []rule {
	var rules []rule
	accept := func(purpose string, match ...clause) {
		rules = append(rules, newRule("", ourComment+" "+purpose, joined(match), clause{&expr.Counter{}}, verdict(expr.VerdictAccept)))
	}
	for _, family := range f.families {
		only := family.only()
		if of != nftables.TableFamilyINet {
			if only = nil; byte(of) != family.number {
				continue
			}
		}
		accept("from pods", only, within(family.saddr, family.network))
		accept("to pods", only, within(family.daddr, family.network))
	}
	if len(rules) > 0 {
		accept("services", hasBits(mark(), f.config.Marks.Admit))
	}
	return rules
}

// InputDropped names a foreign input chain that drops by default, or returns "". Traffic through
// IPVS crosses that hook.
func (f *Firewall) InputDropped() string {
	chains, _ := f.foreignChains(nftables.ChainHookInput) // If this fails, so will the Sync that follows.
	for _, chain := range chains {
		// firewalld accepts by policy, and ends its chain with a reject.
		if drops(chain) || chain.Table.Name == "firewalld" {
			return fmt.Sprintf("chain %q of table %q", chain.Name, chain.Table.Name)
		}
	}
	for _, l := range f.legacyFamilies() {
		if rules, _ := l.list("INPUT"); slices.Contains(rules, "-P INPUT DROP") {
			return "chain INPUT of " + l.program
		}
	}
	return ""
}

func drops(c *nftables.Chain) bool { return c.Policy != nil && *c.Policy == nftables.ChainPolicyDrop }

func (f *Firewall) foreignChains(hook *nftables.ChainHook) ([]*nftables.Chain, error) {
	chains, err := f.conn.ListChains()
	if err != nil {
		return nil, explain("list the nftables chains", err)
	}
	return slices.DeleteFunc(chains, func(c *nftables.Chain) bool {
		routed := slices.Contains([]byte{unix.NFPROTO_INET, unix.NFPROTO_IPV4, unix.NFPROTO_IPV6}, byte(c.Table.Family))
		return !routed || c.Hooknum == nil || *c.Hooknum != *hook || isOurs(c.Table.Name)
	}), nil
}
