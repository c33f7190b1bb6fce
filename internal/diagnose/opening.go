package diagnose

import (
	"fmt"
	"net/netip"
	"strings"

	"twill/internal/netfilter/simulate"
	"twill/subnet"
	"twill/svc"
)

// Listing returns the command that shows a rule.
func Listing(c simulate.Cause) string {
	switch {
	case c.Program != "":
		return Shell("%v -t %v -S %v", c.Program, c.Table, c.Chain)
	case c.Map != "":
		return Shell("nft list map %v %v %v", c.Family, c.Table, c.Map)
	}
	return Shell("nft -a list chain %v %v %v", c.Family, c.Table, c.Chain)
}

// Blocked tells of another program's rule that stops a packet, and how that program lets it pass.
func (n *Node) Blocked(hook simulate.Hook, v simulate.Verdict) *Finding {
	p, c := v.Packet, v.By
	r, _ := n.Network.Range(subnet.FamilyOf(p.To.Addr()))
	// What must pass is the tunnel's port, or else the pod network, or else one destination.
	what, port, ranges := "pod traffic", uint16(0), []netip.Prefix{r.Network}
	switch {
	case p.IPIP:
		what, ranges = "the tunnel's packets, of IP protocol 4", nil
	case p.Outer:
		what, port, ranges = fmt.Sprintf("the tunnel's port, UDP %d", p.To.Port()), p.To.Port(), nil
	case p.ForIPVS && !p.Local(p.To.Addr()):
		what, ranges = "service traffic on its way into IPVS", append(ranges, netip.PrefixFrom(p.To.Addr(), p.To.Addr().BitLen()))
		for _, services := range n.Network.ServiceNetworks() {
			if services.Contains(p.To.Addr()) {
				ranges[1] = services
			}
		}
	case !r.Network.Contains(p.From.Addr()) && !r.Network.Contains(p.To.Addr()) || hook == simulate.Input && !p.Reply:
		what, port, ranges = fmt.Sprintf("%s port %d", strings.ToUpper(p.Protocol.String()), p.To.Port()), p.To.Port(), nil
	}
	f := Found(ForeignDrop, "A firewall %s %s", map[simulate.Fate]string{simulate.Dropped: "drops", simulate.Rejected: "rejects"}[v.Fate], what).
		Seen("A %s packet from %s to %s ends at the %s hook, by %s", map[bool]string{true: "tunnel", false: strings.ToUpper(p.Protocol.String())}[p.IPIP], p.From.Addr(), p.To.Addr(), hook, c)
	if c.Comment != "" {
		f.Seen("Its comment is %q", c.Comment)
	}
	commands := opening(c, hook, p, port, ranges)
	if hook == simulate.Input && port != 0 && !p.Outer && r.Network.Contains(p.From.Addr()) {
		f.Summary += " from pods to the node"
		commands = openingToPods(c, p, r.Network)
	}
	return f.Seen("`%s` shows it", Listing(c)).Fix("Let it pass, and save that in the firewall's own config", commands...)
}

// openingToPods returns the commands that open a port of the node to the pod network, and to no one else.
func openingToPods(c simulate.Cause, p simulate.Packet, pods netip.Prefix) (commands []string) {
	add := func(format string, words ...any) { commands = append(commands, Shell(format, words...)) }
	port, protocols := p.To.Port(), []svc.Protocol{p.Protocol}
	if port == 53 {
		protocols = []svc.Protocol{svc.UDP, svc.TCP}
	}
	if c.Owner == simulate.Firewalld {
		return opening(c, simulate.Input, p, 0, []netip.Prefix{pods})
	}
	for _, protocol := range protocols {
		switch {
		case c.Owner == simulate.UFW:
			add("ufw allow from %v to any port %v proto %v", pods, port, protocol)
		case c.Program != "":
			add("%v -t %v -I %v -s %v -p %v --dport %v -j ACCEPT", c.Program, c.Table, c.Chain, pods, protocol, port)
		default:
			ip := map[bool]string{true: "ip", false: "ip6"}[pods.Addr().Is4()]
			add("nft insert rule %v %v %v %v saddr %v %v dport %v accept", c.Family, c.Table, c.Chain, ip, pods, protocol, port)
		}
	}
	return commands
}

// opening returns the commands that let a port, or what comes from and goes to some ranges, past a rule.
func opening(c simulate.Cause, hook simulate.Hook, p simulate.Packet, port uint16, ranges []netip.Prefix) (commands []string) {
	add := func(format string, words ...any) { commands = append(commands, Shell(format, words...)) }
	chain := c.Chain
	if c.Owner == simulate.Docker {
		chain = "DOCKER-USER"
	}
	ip, route := map[bool]string{true: "ip", false: "ip6"}[p.To.Addr().Is4()], map[bool]string{true: "route "}[hook == simulate.Forward]
	if p.IPIP {
		switch {
		case c.Owner == simulate.Firewalld:
			add("firewall-cmd --permanent --add-protocol=4")
		case c.Owner == simulate.UFW:
			// ufw has no name for the protocol.
			add("ufw allow from %v to %v", p.From.Addr(), p.To.Addr())
		case c.Program != "":
			add("%v -t %v -I %v -p 4 -j ACCEPT", c.Program, c.Table, chain)
		default:
			add("nft insert rule %v %v %v ip protocol 4 accept", c.Family, c.Table, chain)
		}
	}
	if port != 0 {
		switch {
		case c.Owner == simulate.Firewalld:
			add("firewall-cmd --permanent --add-port=%v/%v", port, p.Protocol)
		case c.Owner == simulate.UFW:
			add("ufw "+route+"allow %v/%v", port, p.Protocol)
		case c.Program != "":
			add("%v -t %v -I %v -p %v --dport %v -j ACCEPT", c.Program, c.Table, chain, p.Protocol, port)
		default:
			add("nft insert rule %v %v %v %v dport %v accept", c.Family, c.Table, chain, p.Protocol, port)
		}
	}
	for _, r := range ranges {
		switch {
		case c.Owner == simulate.Firewalld:
			add("firewall-cmd --permanent --zone=trusted --add-source=%v", r)
		case c.Owner == simulate.UFW:
			add("ufw "+route+"allow from %v", r)
			add("ufw "+route+"allow to %v", r)
		case c.Program != "":
			add("%v -t %v -I %v -s %v -j ACCEPT", c.Program, c.Table, chain, r)
			add("%v -t %v -I %v -d %v -j ACCEPT", c.Program, c.Table, chain, r)
		default:
			add("nft insert rule %v %v %v %v saddr %v accept", c.Family, c.Table, chain, ip, r)
			add("nft insert rule %v %v %v %v daddr %v accept", c.Family, c.Table, chain, ip, r)
		}
	}
	if c.Owner == simulate.Firewalld {
		add("firewall-cmd --reload")
	}
	return commands
}
