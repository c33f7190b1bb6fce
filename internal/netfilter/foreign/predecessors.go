package foreign

import (
	"crypto/sha512"
	"fmt"
	"slices"
	"strings"

	"github.com/google/nftables"

	"twill/internal/netfilter/nftable"
	"twill/internal/node/layout"
)

// ProxyMode is how kube-proxy has programmed a node.
type ProxyMode string

// kube-proxy's modes. The zero value is a node without its rules.
const (
	ProxyIPTables ProxyMode = "iptables"
	ProxyNFTables ProxyMode = "nftables"
	ProxyIPVS     ProxyMode = "ipvs"
)

// KubeRouterChain is the Policy of a node with kube-router's controller, which k3s has too.
const KubeRouterChain = "KUBE-ROUTER-FORWARD"

// Findings is whose rules a node has.
type Findings struct {
	// Engine is that of twill's own tables.
	Engine    string
	KubeProxy ProxyMode
	// KubeProxyLoaded says that it has got as far as the services. Every cluster has one.
	KubeProxyLoaded bool
	Flannel         bool
	// Policy names a chain or table of a controller that enforces NetworkPolicy.
	Policy string
	// Legacy says why legacy iptables, which is in use, cannot be read.
	Legacy error
}

// Survey reads nftables and legacy iptables, and changes nothing.
func Survey() (f Findings, err error) {
	conn, err := nftable.Connect()
	if err != nil {
		return f, err
	}
	defer func() { _ = conn.CloseLasting() }()
	chains, err := conn.ListChains()
	if err != nil {
		return f, nftable.Explain("list the nftables chains", err)
	}
	for _, c := range chains {
		if engine := layout.EngineOfTable(c.Table.Name); engine != "" && c.Table.Family == nftables.TableFamilyINet {
			f.Engine = engine
		}
		f.note(c.Table.Name, c.Name)
	}
	for _, t := range legacyTables() {
		rules, err := t.list()
		if err != nil {
			f.Legacy = err
		}
		for _, chain := range rules.chains() {
			f.note(t.name, chain)
		}
	}
	return f, nil
}

func (f *Findings) note(table, chain string) {
	if table == "kube-proxy" && strings.HasPrefix(chain, "service-") && strings.Contains(chain, "/") || strings.HasPrefix(chain, "KUBE-SVC-") {
		f.KubeProxyLoaded = true
	}
	switch {
	case table == "kube-proxy":
		f.KubeProxy = ProxyNFTables
	case chain == "KUBE-NODE-PORT":
		f.KubeProxy, f.KubeProxyLoaded = ProxyIPVS, true
	case chain == "KUBE-NODEPORTS":
		f.KubeProxy = ProxyIPTables
	case strings.HasPrefix(chain, "FLANNEL-") || strings.HasPrefix(table, "flannel-ipv"):
		f.Flannel = true
	case table == "kube-network-policies":
		f.Policy = table
	case chain == KubeRouterChain || chain == "cali-FORWARD":
		f.Policy = chain
	}
}

// Predecessors says whose rules twill has taken the place of.
type Predecessors struct {
	KubeProxy bool
	// FlannelMasquerade and FlannelForward are flannel's two kinds of rule.
	FlannelMasquerade, FlannelForward bool
	// Portmap holds the containers whose host ports twill now serves.
	Portmap []string
}

// doomed returns a test for the iptables chains that are to go. The kubelet's are not among them.
func (p Predecessors) doomed() func(chain string) bool {
	names := map[string]bool{"FLANNEL-POSTRTG": p.FlannelMasquerade, "FLANNEL-FWD": p.FlannelForward}
	for _, name := range []string{
		"SERVICES", "EXTERNAL-SERVICES", "NODEPORTS", "NODE-PORT", "LOAD-BALANCER", "POSTROUTING", "MARK-MASQ", "FORWARD",
		"PROXY-FIREWALL", "PROXY-CANARY", "SOURCE-RANGES-FIREWALL", "IPVS-FILTER", "IPVS-OUT-FILTER",
	} {
		names["KUBE-"+name] = p.KubeProxy
	}
	for _, id := range p.Portmap {
		const longestChain = 28
		names[fmt.Sprintf("CNI-DN-%x", sha512.Sum512([]byte(layout.CNINetwork+id)))[:longestChain]] = true
	}
	return func(chain string) bool {
		return names[chain] || p.KubeProxy && slices.ContainsFunc([]string{"KUBE-SVC-", "KUBE-SVL-", "KUBE-EXT-", "KUBE-XLB-", "KUBE-FW-", "KUBE-SEP-"},
			func(start string) bool { return strings.HasPrefix(chain, start) })
	}
}

// isEntry reports a chain whose jumps to doomed ones are theirs too.
func isEntry(chain string) bool {
	return slices.Contains([]string{"PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING", "CNI-HOSTPORT-DNAT"}, chain)
}

// A jumpRule is a rule that leads from one chain to another.
type jumpRule struct{ from, to string }

// condemn returns which of an iptables table's chains go. One that another program's chain leads to
// stays, with all that it leads to. jumps is asked only for chains that stay.
func condemn(chains []string, doomed func(string) bool, jumps func(chain string) ([]string, error)) (map[string]bool, error) {
	going, staying := map[string]bool{}, []string{}
	for _, chain := range chains {
		if doomed(chain) {
			going[chain] = true
		} else if !isEntry(chain) {
			staying = append(staying, chain)
		}
	}
	for ; len(staying) > 0 && len(going) > 0; staying = staying[1:] {
		targets, err := jumps(staying[0])
		if err != nil {
			return nil, err
		}
		for _, target := range targets {
			if going[target] {
				delete(going, target)
				staying = append(staying, target)
			}
		}
	}
	return going, nil
}
