package firewall

import (
	"github.com/google/nftables/expr"

	"twill/svc"
)

// kubeProxyMark is on the packets that a kube-proxy beside us will masquerade itself.
const kubeProxyMark = 0x4000

func (f *Firewall) masquerade() clause { return clause{&expr.Masq{FullyRandom: f.config.FullyRandom}} }

// serviceMasqueradeRules hide a service's client only where the reply would otherwise miss this
// node, which has to undo the DNAT. They match on the connection's first destination, which works
// for IPVS too: it does not set conntrack's DNAT bit.
func (f *Firewall) serviceMasqueradeRules(t *table, family family, frontends *set) {
	hairpin, keepSource := t.pin("hairpin"+family.suffix, family.saddr, family.daddr), t.pin("keep-source"+family.suffix, family.frontend()...)
	hairpin.shared = true
	const chain = "masquerade-service"
	fromPod, accept := within(family.saddr, family.subnet), verdict(expr.VerdictAccept)
	t.rule("postrouting", "connections to a service", family.only(), member(frontends, family.original()...), jump(chain))
	t.rule(chain, "a pod reaches itself", family.only(), member(hairpin, family.saddr, family.daddr), f.masquerade())
	t.rule(chain, "pod to pod keeps its source", family.only(), fromPod, within(family.daddr, family.network), accept)
	t.rule(chain, "the node is the client", family.only(), isLocal(true, expr.CmpOpEq), f.masquerade())
	t.rule(chain, "a pod leaves the network as it would without a service", family.only(), fromPod, verdict(expr.VerdictReturn))
	t.rule(chain, "the endpoint is on this node and sees the client", family.only(), member(keepSource, family.original()...), accept)
	t.rule(chain, "an outside client", family.only(), f.masquerade())

	t.each(family, func(r *svc.Route, key string, emit func(element)) {
		if r.KeepSource {
			emit(element{set: keepSource, key: key})
		}
		for _, endpoint := range r.Serving {
			if addr := endpoint.Addr(); family.subnet.Contains(addr) {
				emit(element{set: hairpin, key: string(appendAddr(appendAddr(nil, addr), addr))})
			}
		}
	})
}

// networkMasqueradeRules hide what leaves the pod network, and what enters it on the way to
// another node.
func (f *Firewall) networkMasqueradeRules(t *table, family family) {
	leave := func(purpose string, clauses ...clause) {
		t.rule("postrouting", purpose, family.only(), joined(clauses), verdict(expr.VerdictAccept))
	}
	fromNetwork, toNetwork := within(family.saddr, family.network), within(family.daddr, family.network)
	leave("left to kube-proxy", hasBits(mark(), kubeProxyMark))
	leave("pod to pod", within(family.saddr, family.subnet), toNetwork)
	leave("our pods see their clients", within(family.daddr, family.subnet))
	leave("multicast", within(family.daddr, family.multicast))
	for _, except := range f.config.MasqueradeExcept {
		if family.holds(except.Addr()) {
			leave("an exception", fromNetwork, within(family.daddr, except))
		}
	}
	t.rule("postrouting", "leaving the pod network", family.only(), fromNetwork, f.masquerade())
	t.rule("postrouting", "entering it for another node", family.only(), toNetwork, f.masquerade())
}
