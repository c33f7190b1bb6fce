package firewall

import (
	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/xt"
	"golang.org/x/sys/unix"

	"twill/internal/linux/netns"
	"twill/internal/netfilter/nftable"
)

// RequestBridgeNetfilter has the kernel load br_netfilter for the root of a user namespace, which it
// does when it checks a rule with iptables' physdev match. That is safe only in a new namespace, whose
// nftables lock nothing else wants: see kernel.LoadModule. If it fails, the daemon says what to run.
func RequestBridgeNetfilter() {
	ns, err := netns.New()
	if err != nil {
		return
	}
	defer ns.Close()
	conn, err := nftables.New(nftables.WithNetNSFd(ns.Fd()))
	if err != nil {
		return
	}
	// struct xt_physdev_info: four interface names, then a byte each of inverted and wanted tests.
	const bitmask, bridged = 4*unix.IFNAMSIZ + 1, 0x04
	info := make(xt.Unknown, 72)
	info[bitmask] = bridged
	table := conn.AddTable(&nftables.Table{Name: "probe", Family: nftables.TableFamilyIPv4})
	chain := conn.AddChain(&nftables.Chain{Name: "probe", Table: table})
	conn.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: nftable.Clause{&expr.Match{Name: "physdev", Info: &info}}})
	_ = conn.Flush()
}
