package isolation

import (
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"twill/internal/netfilter/nftable"
	"twill/internal/node/layout"
	"twill/internal/policy"
)

// The bridge family's hooks, and priorities ahead of bridge netfilter's and conntrack's.
const (
	bridgePrerouting, bridgePostrouting = 0, 4
	priorityGuard                       = -300
)

// guardTable describes the table that makes addresses worth judging by: a pod can send only from its own, and one that
// is isolated gets only what is for its own. It sees every bridge of the machine, and passes what is not a pod's.
func guardTable(c Config) *table {
	const from, to = "from-pod", "to-pod"
	t := nftable.NewBridgeTable[item](layout.GuardTable)
	t.Hook(from, nftables.ChainTypeFilter, nftables.ChainHookRef(bridgePrerouting), priorityGuard)
	t.Hook(to, nftables.ChainTypeFilter, nftables.ChainHookRef(bridgePostrouting), priorityGuard)
	in, out := nftable.Meta(nftables.TypeIFName, expr.MetaKeyIIFNAME), nftable.Meta(nftables.TypeIFName, expr.MetaKeyOIFNAME)
	guarded, isolated := t.Pin("guarded", in), t.Pin("isolated", out)

	owned := map[bool]*nftable.Set{}
	for _, s := range c.Subnets {
		f := nftable.FamilyOf(s.Addr())
		addrs := t.Pin(named("addresses", f), in, f.Saddr)
		owned[s.Addr().Is4()] = addrs
		t.Rule(to, "for the pod's own address", isEtherType(etherTypeOf(f)), addrs.Has(out, f.Daddr), nftable.Accept())
		if s.Addr().Is6() {
			t.Rule(to, "neighbour discovery", isEtherType(unix.ETH_P_IPV6), isICMPv6(neighbourSolicitation, neighbourAdvertisement), nftable.Accept())
			t.Rule(to, "a bridge that snoops asks who listens", isEtherType(unix.ETH_P_IPV6), isICMPv6(listenerQuery, listenerQuery), nftable.Accept())
			guardDiscovery(t, from, in, guarded)
		}
		t.Rule(from, "from the pod's own address", isEtherType(etherTypeOf(f)), addrs.Has(in, f.Saddr), nftable.Accept())
		if s.Addr().Is4() {
			const senderOffset = 14
			sender := nftable.Payload(nftables.TypeIPAddr, expr.PayloadBaseNetworkHeader, senderOffset)
			t.Rule(from, "ARP for the pod's own address", isEtherType(unix.ETH_P_ARP), addrs.Has(in, sender), nftable.Accept())
			t.Rule(to, "ARP", isEtherType(unix.ETH_P_ARP), nftable.Accept())
		}
	}
	t.Rule(from, "forged, tagged or of another protocol", guarded.Has(in), nftable.Drop())
	t.Rule(to, "broadcast, multicast or misaddressed", isolated.Has(out), nftable.Drop())

	t.Content(func(it item, emit func(element)) {
		p := it.program
		if p == nil || p.Pod.Routes {
			return
		}
		port := string(nftable.PaddedName(p.Key))
		emit(element{Set: guarded, Key: port})
		if !p.Open(policy.Ingress) {
			emit(element{Set: isolated, Key: port})
		}
		for _, addr := range p.Pod.Addrs {
			if addrs := owned[addr.Is4()]; addrs != nil {
				emit(element{Set: addrs, Key: port + key(addr)})
			}
		}
	})
	return t
}

// guardDiscovery lets a pod speak for no address but its own and link-local ones, and use the latter for nothing else.
func guardDiscovery(t *table, from string, in nftable.Field, guarded *nftable.Set) {
	const chain, targetOffset = "discovery", 8
	linkLocal := netip.MustParsePrefix("fe80::/10")
	ipv6, source := isEtherType(unix.ETH_P_IPV6), nftable.FamilyOf(linkLocal.Addr()).Saddr
	target := nftable.Payload(nftables.TypeIP6Addr, expr.PayloadBaseTransportHeader, targetOffset)
	advertises := slices.Concat(ipv6, isICMPv6(neighbourAdvertisement, neighbourAdvertisement))

	t.Chain(chain, "advertisement")
	t.Rule(from, "what IPv6 needs of a link", ipv6, isProtocol(unix.IPPROTO_ICMPV6), guarded.Has(in), nftable.Jump(chain))
	for _, kind := range []byte{routerAdvertisement, redirect} {
		t.Rule(chain, "a pod is no router", ipv6, isICMPv6(kind, kind), nftable.Drop())
	}
	t.Rule(chain, "whose address it advertises", advertises, nftable.Jump("advertisement"))
	// With a set in place of these chains, nft before 1.0.9 could not load the rule set that it has listed.
	advertisers := t.Pin("advertisers", in)
	advertisers.Data = nftables.TypeVerdict
	t.Content(func(it item, emit func(element)) {
		if it.program == nil {
			return
		}
		if i := slices.IndexFunc(it.program.Pod.Addrs, netip.Addr.Is6); i >= 0 {
			own := it.program.Pod.Addrs[i]
			emit(advertisers.GoingTo(string(nftable.PaddedName(it.program.Key)), t.ChainOnDemand(contentName("advertises", own.String()), func(c *nftable.Chain) {
				c.Rules = []nftable.Rule{
					nftable.NewRule(c.Name, "its own", advertises, target.Equals(own.AsSlice()...), nftable.Return()),
					nftable.NewRule(c.Name, "another's", nftable.Drop()),
				}
			})))
		}
	})
	t.Rule("advertisement", "a link-local one", advertises, target.Within(linkLocal), nftable.Return())
	t.Rule("advertisement", "the pod's own", advertisers.Dispatch(in))
	t.Rule("advertisement", "the pod has no address", nftable.Drop())
	for _, sources := range []netip.Prefix{linkLocal, netip.PrefixFrom(netip.IPv6Unspecified(), 128)} {
		t.Rule(chain, "discovery", ipv6, source.Within(sources), isICMPv6(listenerQuery+1, neighbourAdvertisement), nftable.Accept())
		t.Rule(chain, "multicast reports", ipv6, source.Within(sources), isICMPv6(listenerReport2, listenerReport2), nftable.Accept())
	}
}

// isEtherType reads the frame's own field. The kernel puts a VLAN tag back for that, so a tagged frame is none of these.
func isEtherType(number uint16) clause {
	const offset = 12
	return nftable.Payload(nftables.TypeEtherType, expr.PayloadBaseLLHeader, offset).Equals(bigEndian(number)...)
}

func etherTypeOf(f nftable.Family) uint16 {
	if f.Number == unix.NFPROTO_IPV4 {
		return unix.ETH_P_IP
	}
	return unix.ETH_P_IPV6
}
