package ipvs

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/internal/ipmath"
	"twill/internal/linux/kernel"
	"twill/internal/netfilter/firewall"
	"twill/internal/node/layout"
	"twill/internal/reconcile/plan"
	"twill/internal/reconcile/repair"
)

// The routing tables that the firewall's marks select, and the priority of the rules that do it.
const (
	deliverTable  = 7116
	oversizeTable = 7117
	rulePriority  = 116
)

type policyRule struct {
	family, table int
	mark          uint32
}

func (r policyRule) String() string {
	family := "IPv6"
	if r.family == netlink.FAMILY_V4 {
		family = "IPv4"
	}
	return fmt.Sprintf("%s rule %d from mark %#x to table %d", family, rulePriority, r.mark, r.table)
}

func (r policyRule) toNetlink() *netlink.Rule {
	rule := netlink.NewRule()
	rule.Family, rule.Table, rule.Mark, rule.Mask = r.family, r.table, r.mark, &r.mark
	// systemd-networkd deletes every rule that it did not make, except those of this protocol.
	rule.Priority, rule.Protocol = rulePriority, unix.RTPROT_KERNEL
	return rule
}

// syncPolicy makes the kernel hold the policy routes of exactly the subnets' families.
func syncPolicy(subnets []netip.Prefix, marks firewall.Marks, witness repair.Witness) error {
	routes, rules := kernel.Routes{}, map[policyRule]bool{}
	for _, s := range subnets {
		all, family := ipmath.Default(s.Addr()), netlink.FAMILY_V6
		if s.Addr().Is4() {
			bridge, err := netlink.LinkByName(layout.Bridge)
			if err != nil {
				return fmt.Errorf("look up %s: %w", layout.Bridge, err)
			}
			family = netlink.FAMILY_V4
			routes[kernel.RouteKey{Table: oversizeTable, Dst: all}] = kernel.Route{Link: bridge.Attrs().Index}
			rules[policyRule{family, oversizeTable, marks.Oversize}] = true
		}
		routes[kernel.RouteKey{Table: deliverTable, Dst: all}] = kernel.Route{Type: kernel.Local, Link: kernel.LoopbackIndex}
		rules[policyRule{family, deliverTable, marks.Deliver}] = true
	}
	have, err := ownedRules()
	if err != nil {
		return err
	}
	err = kernel.SyncRoutes(routes, func(key kernel.RouteKey, _ kernel.Route) bool {
		return key.Table == deliverTable || key.Table == oversizeTable
	}, witness)
	p := plan.Diff(have, rules)
	refused := func(r policyRule, _ bool) bool { return !witness.Allows(repair.Route, r.String()) }
	maps.DeleteFunc(p.Put, refused)
	maps.DeleteFunc(p.Delete, refused)
	if err := errors.Join(err,
		plan.Each(p.Put, func(r policyRule, _ bool) error { return netlink.RuleAdd(r.toNetlink()) }),
		plan.Each(p.Delete, func(r policyRule, _ bool) error { return netlink.RuleDel(r.toNetlink()) }),
	); err != nil {
		return fmt.Errorf("write the policy routes for IPVS: %w", err)
	}
	return nil
}

func ownedRules() (map[policyRule]bool, error) {
	list, err := kernel.Dump(func() ([]netlink.Rule, error) { return netlink.RuleList(netlink.FAMILY_ALL) })
	if err != nil {
		return nil, fmt.Errorf("list the routing rules: %w", err)
	}
	rules := map[policyRule]bool{}
	for _, r := range list {
		if r.Priority == rulePriority && (r.Table == deliverTable || r.Table == oversizeTable) {
			rules[policyRule{r.Family, r.Table, r.Mark}] = true
		}
	}
	return rules, nil
}
