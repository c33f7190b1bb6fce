package ipvs

import (
	"fmt"
	"maps"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/internal/linux/kernel"
	"twill/internal/netfilter/firewall"
	"twill/internal/reconcile/plan"
	"twill/internal/reconcile/repair"
)

// usualPriority is that of the policy rules on a node where no other program's come earlier.
const usualPriority = 116

type policyRule struct {
	family, priority, table int
	mark, mask              uint32
}

func (r policyRule) String() string {
	family := "IPv6"
	if r.family == netlink.FAMILY_V4 {
		family = "IPv4"
	}
	return fmt.Sprintf("%s rule %d from mark %#x to table %d", family, r.priority, r.mark, r.table)
}

func (r policyRule) toNetlink() *netlink.Rule {
	rule := netlink.NewRule()
	rule.Family, rule.Table, rule.Mark, rule.Mask = r.family, r.table, r.mark, &r.mask
	// systemd-networkd deletes every rule that it did not make, except those of this protocol.
	rule.Priority, rule.Protocol = r.priority, unix.RTPROT_KERNEL
	return rule
}

// syncRules makes the kernel hold the policy rules of exactly the subnets' families.
func syncRules(subnets []netip.Prefix, marks firewall.Marks, witness repair.Witness) error {
	all, err := kernel.Dump(func() ([]netlink.Rule, error) { return netlink.RuleList(netlink.FAMILY_ALL) })
	if err != nil {
		return fmt.Errorf("list the routing rules: %w", err)
	}
	have, want := map[policyRule]bool{}, map[policyRule]bool{}
	for _, r := range all {
		if isOwnTable(r.Table) && r.Mask != nil {
			have[policyRule{r.Family, r.Priority, r.Table, r.Mark, *r.Mask}] = true
		}
	}
	for _, s := range subnets {
		family := netlink.FAMILY_V6
		if s.Addr().Is4() {
			family = netlink.FAMILY_V4
		}
		priority := priorityAhead(all, family)
		want[policyRule{family, priority, deliverTable, marks.Deliver, marks.Deliver}] = true
		if s.Addr().Is4() {
			// wg-quick's mark has this bit and another, and its peer's address may be a frontend's too.
			everyBit := marks.Deliver | marks.Oversize | marks.Admit
			want[policyRule{family, priority, oversizeTable, marks.Oversize, everyBit}] = true
		}
	}
	p := plan.Diff(have, want)
	refused := func(r policyRule, _ bool) bool { return !witness.Allows(repair.Route, r.String()) }
	// A rule that moves keeps its old place until it has the new one.
	wanted := len(p.Put)
	maps.DeleteFunc(p.Put, refused)
	err = plan.Each(p.Put, func(r policyRule, _ bool) error { return netlink.RuleAdd(r.toNetlink()) })
	if err != nil || len(p.Put) < wanted {
		return err
	}
	maps.DeleteFunc(p.Delete, refused)
	return plan.Each(p.Delete, func(r policyRule, _ bool) error { return netlink.RuleDel(r.toNetlink()) })
}

// priorityAhead returns one that comes before every other program's rule. NetBird's are at 100 to 110, and
// wg-quick's go just ahead of whichever is first. Either would send a marked packet by the main table or the VPN's.
//
// Rules up to priority 3 stay ahead. The kernel numbers wg-quick's two downward, and their order is lost at 0.
func priorityAhead(all []netlink.Rule, family int) int {
	const lowest = 3
	priority := usualPriority
	for _, r := range all {
		if r.Family == family && r.Priority > lowest && !isOwnTable(r.Table) && r.Table != unix.RT_TABLE_LOCAL {
			priority = min(priority, r.Priority-1)
		}
	}
	return priority
}
