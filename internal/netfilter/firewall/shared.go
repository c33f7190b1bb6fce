package firewall

import (
	"fmt"
	"net/netip"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"twill/internal/node/layout"
	"twill/svc"
)

// shared describes the table that does not depend on the engine.
func (f *Firewall) shared() *table {
	t := newTable(sharedTable)
	t.chain("sources", "allowed", "guard", "masquerade-service")
	t.refuseChain()
	for _, at := range []struct {
		name string
		hook *nftables.ChainHook
	}{{"prerouting", nftables.ChainHookPrerouting}, {"output", nftables.ChainHookOutput}} {
		// A NAT chain sees only the first packet of a connection, so these cost the others nothing.
		t.hook("sources-"+at.name, nftables.ChainTypeNAT, at.hook, prioritySources)
		t.hook("guard-"+at.name, nftables.ChainTypeNAT, at.hook, priorityGuard)
		t.rule("guard-"+at.name, "what no one has translated", jump("guard"))
	}
	t.rule("sources", "a listed client goes on", jump("allowed"))
	t.rule("sources", "any other hears nothing", verdict(expr.VerdictDrop))

	t.hook("admit", nftables.ChainTypeFilter, nftables.ChainHookForward, priorityAdmit)
	t.hook("admitted", nftables.ChainTypeFilter, nftables.ChainHookForward, priorityAdmitted)
	t.rule("admitted", "the mark must not reach a tunnel", hasBits(mark(), f.config.Marks.Admit), clearMark(f.config.Marks.Admit))

	t.hook("postrouting", nftables.ChainTypeNAT, nftables.ChainHookPostrouting, prioritySNAT)
	t.rule("postrouting", "what stays on the node keeps its source", linkName(expr.MetaKeyOIFNAME, expr.CmpOpEq, "lo"), verdict(expr.VerdictAccept))

	// Even an empty chain costs every packet a call.
	if f.config.CountBytes {
		t.hook("count-input", nftables.ChainTypeFilter, nftables.ChainHookInput, priorityCount)
		t.hook("count-postrouting", nftables.ChainTypeFilter, nftables.ChainHookPostrouting, priorityCount)
	}

	f.martianRules(t, f.families[0])
	for _, family := range f.families {
		frontends := t.pin("frontends"+family.suffix, family.frontend()...)
		frontends.stale = func(key []byte) {
			if frontend, ok := parseFrontend(key); ok {
				f.retired = append(f.retired, frontend)
			}
		}
		t.each(family, func(_ *svc.Route, key string, emit func(element)) { emit(element{set: frontends, key: key}) })
		t.rule("admit", "service traffic may pass a host firewall", family.only(), member(frontends, family.original()...), setMark(f.config.Marks.Admit))

		sourceRules(t, family)
		f.trafficRules(t, family, frontends)
		f.guardRules(t, family, frontends)
		f.serviceMasqueradeRules(t, family, frontends)
		if f.config.Masquerade {
			f.networkMasqueradeRules(t, family)
		}
	}
	return t
}

// each adds content for the routes of one family. It is given each one's frontend as a key.
func (t *table) each(f family, content func(r *svc.Route, key string, emit func(element))) {
	t.content = append(t.content, func(r *svc.Route, emit func(element)) {
		if f.holds(r.Frontend.Addr.Addr()) {
			content(r, frontendKey(r.Frontend), emit)
		}
	})
}

// refuseChain adds a chain that tells the client at once. TCP gets a reset, since ICMP is rate-limited.
func (t *table) refuseChain() {
	t.chain("refuse")
	t.rule("refuse", "refuse TCP", equal(protocol(), unix.IPPROTO_TCP), clause{&expr.Reject{Type: unix.NFT_REJECT_TCP_RST}})
	t.rule("refuse", "refuse the rest", clause{&expr.Reject{Type: unix.NFT_REJECT_ICMPX_UNREACH, Code: unix.NFT_REJECT_ICMPX_PORT_UNREACH}})
}

// martianRules take back what route_localnet gives away. Ports on 127.0.0.1 need that setting,
// which would also let neighbours reach whatever listens there.
func (f *Firewall) martianRules(t *table, family family) {
	loopback := netip.MustParsePrefix("127.0.0.0/8")
	if !family.holds(loopback.Addr()) {
		return
	}
	exposed := linkName(expr.MetaKeyIIFNAME, expr.CmpOpEq, layout.Bridge)
	if f.config.LoopbackAnywhere {
		exposed = linkName(expr.MetaKeyIIFNAME, expr.CmpOpNeq, "lo")
	}
	t.rule("sources-prerouting", "only the node may reach its loopback", family.only(), within(family.daddr, loopback), exposed, verdict(expr.VerdictDrop))
	t.rule("sources-prerouting", "or speak as it", family.only(), within(family.saddr, loopback), exposed, verdict(expr.VerdictDrop))
}

// sourceRules hold load-balancer addresses to their source ranges. There is a hashed set for each
// prefix length in use, since one set of intervals is rebuilt whole at every change.
func sourceRules(t *table, family family) {
	restricted := t.pin("restricted"+family.suffix, family.frontend()...)
	for _, chain := range []string{"sources-prerouting", "sources-output"} {
		t.rule(chain, "frontends with source ranges", family.only(), member(restricted, family.frontend()...), jump("sources"))
	}
	t.each(family, func(r *svc.Route, key string, emit func(element)) {
		if len(r.SourceRanges) > 0 {
			emit(element{set: restricted, key: key})
		}
		for _, p := range r.SourceRanges {
			allowed := t.onDemand(fmt.Sprintf("allowed%s-%d", family.suffix, p.Bits()), func(s *set) {
				fields := append(family.frontend(), leading(family.saddr, p.Bits()))
				s.key = typeOf(fields...)
				s.rules = []rule{newRule("allowed", fmt.Sprintf("ranges of length %d", p.Bits()), family.only(), member(s, fields...), verdict(expr.VerdictAccept))}
			})
			emit(element{set: allowed, key: string(appendAddr([]byte(key), p.Addr()))})
		}
	})
}

// guardRules turn away the new connections that no engine will serve. They come after DNAT, so
// they see only what was not translated.
func (f *Firewall) guardRules(t *table, family family, frontends *set) {
	refused, dropped := t.pin("refused"+family.suffix, family.frontend()...), t.pin("dropped"+family.suffix, family.frontend()...)
	t.rule("guard", "no endpoint on any node", family.only(), member(refused, family.frontend()...), jump("refuse"))
	t.rule("guard", "none that this node may use", family.only(), member(dropped, family.frontend()...), verdict(expr.VerdictDrop))
	for _, network := range f.config.ServiceNetworks {
		if family.holds(network.Addr()) {
			t.rule("guard", "left for IPVS", family.only(), member(frontends, family.frontend()...), verdict(expr.VerdictAccept))
			t.rule("guard", "no such service or port", family.only(), within(family.daddr, network), jump("refuse"))
		}
	}
	t.each(family, func(r *svc.Route, key string, emit func(element)) {
		if r.Drop {
			emit(element{set: dropped, key: key})
		} else if len(r.Targets) == 0 {
			emit(element{set: refused, key: key})
		}
	})
}
