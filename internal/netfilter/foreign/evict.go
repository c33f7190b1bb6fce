package foreign

import (
	"errors"
	"fmt"
	"maps"
	"os/exec"
	"slices"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"

	"twill/internal/netfilter/nftable"
)

// chainsPerCommit bounds one transaction. kube-proxy leaves a chain for each endpoint.
const chainsPerCommit = 2000

// Evict removes the rules of twill's predecessors, and reports whether there were any. Ours must be in
// place: a translated connection goes on only while the node has some NAT chain.
func Evict(p Predecessors) (found bool, err error) {
	conn, err := nftable.Connect()
	if err != nil {
		return false, err
	}
	defer func() { _ = conn.CloseLasting() }()
	all, err := conn.ListChains()
	if err != nil {
		return false, nftable.Explain("list the nftables chains", err)
	}
	byTable := map[nftables.Table]map[string]*nftables.Chain{}
	for _, c := range all {
		if byTable[*c.Table] == nil {
			byTable[*c.Table] = map[string]*nftables.Chain{}
		}
		byTable[*c.Table][c.Name] = c
	}
	var errs []error
	note := func(some bool, err error) { found, errs = found || some, append(errs, err) }
	for table, chains := range byTable {
		switch table.Name {
		case "nat", "filter", "mangle":
			note(evictChains(conn, chains, p.doomed()))
		case "cni_hostport":
			note(evictRules(conn, chains, func(r *nftables.Rule) bool { return slices.Contains(p.Portmap, nftable.CommentOf(r)) }))
		case "kube-proxy", "flannel-ipv4", "flannel-ipv6":
			if table.Name == "kube-proxy" && p.KubeProxy || table.Name != "kube-proxy" && p.FlannelMasquerade {
				conn.DelTable(&table)
				note(true, conn.Flush())
			}
		}
	}
	for _, t := range legacyTables() {
		note(t.evict(p.doomed()))
	}
	if err := errors.Join(errs...); err != nil {
		return found, fmt.Errorf("remove flannel's and kube-proxy's rules: %w", err)
	}
	if p.KubeProxy {
		evictIPSets()
	}
	return found, nil
}

func targetOf(r *nftables.Rule) string {
	for _, e := range r.Exprs {
		if v, ok := e.(*expr.Verdict); ok {
			return v.Chain
		}
	}
	return ""
}

// evictChains works on one table of iptables-nft.
func evictChains(conn *nftables.Conn, chains map[string]*nftables.Chain, doomed func(string) bool) (bool, error) {
	going, err := condemn(slices.Collect(maps.Keys(chains)), doomed, func(name string) (targets []string, err error) {
		rules, err := conn.GetRules(chains[name].Table, chains[name])
		for _, r := range rules {
			targets = append(targets, targetOf(r))
		}
		return targets, err
	})
	if len(going) == 0 {
		return false, err
	}
	entries := maps.Clone(chains)
	maps.DeleteFunc(entries, func(name string, _ *nftables.Chain) bool { return !isEntry(name) })
	if _, err := evictRules(conn, entries, func(r *nftables.Rule) bool { return going[targetOf(r)] }); err != nil {
		return true, err
	}
	for _, step := range []func(*nftables.Chain){conn.FlushChain, conn.DelChain} {
		for batch := range slices.Chunk(slices.Collect(maps.Keys(going)), chainsPerCommit) {
			for _, name := range batch {
				step(chains[name])
			}
			if err := conn.Flush(); err != nil {
				return true, err
			}
		}
	}
	return true, nil
}

func evictRules(conn *nftables.Conn, chains map[string]*nftables.Chain, theirs func(*nftables.Rule) bool) (found bool, err error) {
	for _, chain := range chains {
		rules, failure := conn.GetRules(chain.Table, chain)
		err = errors.Join(err, failure)
		for _, r := range rules {
			if theirs(r) {
				found, err = true, errors.Join(err, conn.DelRule(&nftables.Rule{Table: chain.Table, Chain: chain, Handle: r.Handle}))
			}
		}
	}
	return found, errors.Join(err, conn.Flush())
}

// evictIPSets removes those of kube-proxy's IPVS mode. Once no rule names them they do no harm, so
// a failure is not reported.
func evictIPSets() {
	sets, _ := netlink.IpsetListAll()
	for _, set := range sets {
		name, theirs := strings.CutPrefix(set.SetName, "KUBE-")
		if name = strings.TrimPrefix(name, "6-"); theirs && slices.ContainsFunc(
			[]string{"CLUSTER-IP", "LOOP-BACK", "IPVS-IPS", "HEALTH-CHECK-NODE-PORT", "EXTERNAL-IP", "LOAD-BALANCER", "NODE-PORT-"},
			func(start string) bool { return strings.HasPrefix(name, start) }) {
			_ = netlink.IpsetDestroy(set.SetName)
		}
	}
}

// A legacyTable is one table of legacy iptables.
type legacyTable struct {
	legacyFamily
	name string
}

func legacyTables() (tables []legacyTable) {
	for _, family := range []string{"ip", "ip6"} {
		for _, name := range legacyTableNames(family) {
			if name == "nat" || name == "filter" || name == "mangle" {
				tables = append(tables, legacyTable{legacyFamily{program: family + "tables-legacy"}, name})
			}
		}
	}
	return tables
}

// A listing is the lines of `iptables -S`.
type listing []string

func (t legacyTable) list() (listing, error) {
	out, err := t.run("-t", t.name, "-S")
	if err != nil {
		return nil, fmt.Errorf("read the %s table of legacy iptables: %w", t.name, err)
	}
	return strings.Split(strings.TrimSpace(string(out)), "\n"), nil
}

func (l listing) chains() (names []string) {
	for _, line := range l {
		if name, ok := strings.CutPrefix(line, "-N "); ok {
			names = append(names, name)
		}
	}
	return names
}

// jumpOf reads a line. A jump to a chain has nothing after it.
func jumpOf(line string) (j jumpRule) {
	if words := strings.Fields(line); len(words) >= 4 && words[0] == "-A" && (words[len(words)-2] == "-j" || words[len(words)-2] == "-g") {
		j = jumpRule{words[1], words[len(words)-1]}
	}
	return j
}

// evict is one run of iptables-restore, which the kernel applies whole.
func (t legacyTable) evict(doomed func(string) bool) (bool, error) {
	rules, err := t.list()
	if errors.Is(err, exec.ErrNotFound) {
		return false, nil // Survey reports it.
	}
	targets := map[string][]string{}
	for _, line := range rules {
		j := jumpOf(line)
		targets[j.from] = append(targets[j.from], j.to)
	}
	going, _ := condemn(rules.chains(), doomed, func(chain string) ([]string, error) { return targets[chain], nil })
	if len(going) == 0 {
		return false, err
	}
	script := []string{"*" + t.name}
	for _, line := range rules {
		if j := jumpOf(line); isEntry(j.from) && going[j.to] {
			script = append(script, "-D"+strings.TrimPrefix(line, "-A"))
		}
	}
	for _, command := range []string{"-F ", "-X "} {
		for chain := range going {
			script = append(script, command+chain)
		}
	}
	return true, t.restore(strings.Join(append(script, "COMMIT\n"), "\n"))
}
