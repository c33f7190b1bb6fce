package review

import (
	"net/netip"
	"testing"

	networkingv1 "k8s.io/api/networking/v1"

	"twill/internal/linux/conntrack"
	"twill/internal/policy"
	"twill/internal/policy/document"
	"twill/internal/reconcile/publish"
)

func TestCuts(t *testing.T) {
	const near, far, gateway, tunnel, admitted, stranger = "10.244.1.2", "10.244.2.2", "10.244.1.1", "10.244.1.0", "192.0.2.7", "198.51.100.1"
	addr := netip.MustParseAddr
	var inventory policy.Inventory
	inventory.Pods.Replace(map[policy.ID]*policy.Pod{
		{Name: "near"}: {ID: policy.ID{Namespace: "x", Name: "near"}, Addrs: []netip.Addr{addr(near)}},
		{Name: "far"}:  {ID: policy.ID{Namespace: "x", Name: "far"}, Addrs: []netip.Addr{addr(far)}},
	}, publish.Complete)
	before := New(&inventory)
	after := New(&inventory).With([]document.Document{{Namespace: "x", Name: "p", NetworkPolicy: &networkingv1.NetworkPolicySpec{
		Ingress: []networkingv1.NetworkPolicyIngressRule{{From: []networkingv1.NetworkPolicyPeer{{IPBlock: &networkingv1.IPBlock{CIDR: "192.0.2.0/24"}}}}},
	}}}, nil)
	node := Node{Addrs: []netip.Addr{addr(gateway), addr(tunnel)}, Subnets: []netip.Prefix{netip.MustParsePrefix("10.244.1.0/24")}}
	for name, tc := range map[string]struct {
		client, source, server string
		cut                    bool
	}{
		"a stranger":                       {stranger, stranger, near, true},
		"an admitted host":                 {admitted, admitted, near, false},
		"the same, masqueraded on the way": {admitted, tunnel, far, true},
		"the same, masqueraded here":       {admitted, gateway, near, false},
		"the pod's own node":               {gateway, gateway, near, false},
		"another node":                     {tunnel, tunnel, far, true},
	} {
		conn := conntrack.Connection{Client: netip.AddrPortFrom(addr(tc.client), 1), Server: netip.AddrPortFrom(addr(tc.server), 80), Source: addr(tc.source)}
		if cut, ok := node.Cuts(before, after, conn); ok != tc.cut || ok && cut.Reason() != "ingress of x/p" {
			t.Errorf("%s: got %+v, %v", name, cut, ok)
		}
		if _, ok := node.Cuts(after, after, conn); ok {
			t.Errorf("%s: cut by no change", name)
		}
	}
}
