package labtest

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/google/nftables"
	mobyipvs "github.com/moby/ipvs"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/internal/lab"
	"twill/internal/linux/bridge"
	"twill/internal/linux/kernel"
	"twill/internal/node/layout"
)

// A dump is lines that describe a kernel.
type dump struct {
	lines []string
	err   error
}

func (d *dump) add(format string, args ...any) {
	d.lines = append(d.lines, fmt.Sprintf(format, args...))
}

func listed[T any](d *dump, list func() (T, error)) T {
	all, err := list()
	d.err = errors.Join(d.err, err)
	return all
}

// Rules describes the nftables and IPVS of the calling thread's namespace, less what packets have put there.
func Rules(engine string) ([]string, error) {
	d := new(dump)
	d.rules(engine)
	slices.Sort(d.lines)
	return d.lines, d.err
}

func (d *dump) rules(engine string) {
	conn := new(nftables.Conn)
	for _, chain := range listed(d, conn.ListChains) {
		d.add("%s chain %s", chain.Table.Name, chain.Name)
		for _, r := range listed(d, func() ([]*nftables.Rule, error) { return conn.GetRules(chain.Table, chain) }) {
			d.add("%s %s rule %q of %d", chain.Table.Name, chain.Name, r.UserData, len(r.Exprs))
		}
	}
	for _, table := range listed(d, conn.ListTables) {
		d.add("%s flags %d", table.Name, table.Flags)
		for _, set := range listed(d, func() ([]*nftables.Set, error) { return conn.GetSets(table) }) {
			if d.add("%s set %s", table.Name, set.Name); set.HasTimeout {
				continue
			}
			for _, e := range listed(d, func() ([]nftables.SetElement, error) { return conn.GetSetElements(set) }) {
				if engine == "userspace" && strings.Contains(set.Name, "slots") {
					e.Val = e.Val[:len(e.Val)-4] // The kernel picks the proxy's ports.
				}
				d.add("%s %s %x: %x", table.Name, set.Name, e.Key, e.Val)
			}
		}
	}
	if engine != "ipvs" {
		return
	}
	handle, err := mobyipvs.New("")
	if d.err = errors.Join(d.err, err); err != nil {
		return
	}
	defer handle.Close()
	d.add("ipvs timeouts %+v", listed(d, handle.GetConfig))
	for _, s := range listed(d, handle.GetServices) {
		name := fmt.Sprint(s.Protocol, s.Address, s.Port)
		d.add("ipvs %s %s flags %x timeout %d", name, s.SchedName, s.Flags, s.Timeout)
		for _, to := range listed(d, func() ([]*mobyipvs.Destination, error) { return handle.GetDestinations(s) }) {
			d.add("ipvs %s to %s:%d weight %d mode %d", name, to.Address, to.Port, to.Weight, to.ConnectionFlags&mobyipvs.ConnFwdMask)
		}
	}
}

func (d *dump) links() {
	names := map[int]string{}
	links := listed(d, kernel.Links)
	for _, link := range links {
		names[link.Attrs().Index] = link.Attrs().Name
	}
	for _, link := range links {
		a := link.Attrs()
		if strings.HasPrefix(a.Name, "veth") {
			port, _ := netlink.LinkGetProtinfo(link) // What is no port has no mode.
			d.add("port %s of %q up %t hairpin %t", a.Name, names[a.MasterIndex], a.Flags&net.FlagUp != 0, port.Hairpin)
		} else if layout.IsOverlay(a.Name) {
			d.add("link %s %s of %q up %t mtu %d %s", a.Name, a.HardwareAddr, names[a.MasterIndex], a.Flags&net.FlagUp != 0, a.MTU,
				listed(d, func() (any, error) { return kernel.Addresses(link) }))
		}
	}
	for _, r := range listed(d, func() ([]netlink.Route, error) {
		return netlink.RouteListFiltered(netlink.FAMILY_ALL, new(netlink.Route), netlink.RT_FILTER_TABLE)
	}) {
		if r.Protocol == kernel.Protocol || r.Table == unix.RT_TABLE_MAIN && layout.IsOverlay(names[r.LinkIndex]) && kernel.Prefix(r.Dst).Addr().IsGlobalUnicast() {
			d.add("route %s type %d via %s dev %s table %d protocol %d", r.Dst, r.Type, r.Gw, names[r.LinkIndex], r.Table, r.Protocol)
		}
	}
	for _, r := range listed(d, func() ([]netlink.Rule, error) { return netlink.RuleList(netlink.FAMILY_ALL) }) {
		d.add("rule %d family %d mark %x table %d protocol %d", r.Priority, r.Family, r.Mark, r.Table, r.Protocol)
	}
	for _, family := range []int{netlink.FAMILY_ALL, unix.AF_BRIDGE} {
		for _, n := range listed(d, func() ([]netlink.Neigh, error) { return netlink.NeighList(0, family) }) {
			if n.State&netlink.NUD_PERMANENT != 0 && n.IP != nil && layout.IsOverlay(names[n.LinkIndex]) {
				d.add("entry %s %s %s", names[n.LinkIndex], n.IP, n.HardwareAddr)
			}
		}
	}
}

// Holdings describes all that twill owns on a node, in the kernel and in other programs' folders.
func Holdings(n *lab.Node, engine string) ([]string, error) {
	d := new(dump)
	err := n.Do(func() error {
		d.rules(engine)
		d.links()
		for _, option := range []bridge.Option{bridge.NetfilterOption(true), bridge.NetfilterOption(false)} {
			d.add("bridge %s %t", option, listed(d, option.IsOn))
		}
		for _, name := range []kernel.Sysctl{
			"ipv4/ip_forward", "ipv6/conf/all/forwarding", "ipv4/conf/cni0/forwarding", "ipv4/conf/cni0/route_localnet", "ipv4/vs/conntrack",
			"netfilter/nf_conntrack_tcp_be_liberal",
		} {
			value, _ := ("net/" + name).Get() // One that the kernel lacks is the same each time.
			d.add("sysctl %s %d", name, value)
		}
		return nil
	})
	for _, path := range []string{n.Paths.Conflist(), n.Paths.PluginBinary(), n.Paths.SubnetFile, n.Paths.ResolvConf()} {
		// The start of each is enough, and quick.
		start := make([]byte, 4096)
		if file, err := os.Open(path); err == nil {
			_, _ = file.Read(start)
			info, _ := file.Stat()
			d.add("file %s %s %d %x", path, info.Mode(), info.Size(), sha256.Sum256(start))
			_ = file.Close()
		}
	}
	slices.Sort(d.lines)
	return d.lines, errors.Join(err, d.err)
}

// Differences returns an error that lists the lines which only one of two sorted descriptions has.
func Differences(want, got []string) error {
	var text []string
	for sign, pair := range map[string][2][]string{"missing: ": {want, got}, "extra: ": {got, want}} {
		for _, line := range pair[0] {
			if _, found := slices.BinarySearch(pair[1], line); !found {
				text = append(text, sign+line)
			}
		}
	}
	if slices.Equal(want, got) {
		return nil
	}
	return fmt.Errorf("the node holds %d things, and should hold %d:\n%s", len(got), len(want), strings.Join(text, "\n"))
}

// AwaitHoldings waits until a node has exactly what it once had.
func AwaitHoldings(t testing.TB, n *lab.Node, engine string, want []string) {
	t.Helper()
	Eventually(t, func() error {
		got, err := Holdings(n, engine)
		if err != nil {
			return err
		}
		return Differences(want, got)
	})
}

// Script runs a shell script on a host, with the machine's own tools and twill's commands for a node.
func Script(t testing.TB, h *lab.Host, n *lab.Node, script string) string {
	t.Helper()
	for _, tool := range []string{"ip", "nft", "iptables-legacy"} {
		Tool(t, tool)
	}
	cmd := Command(t, "sh -ec")
	cmd.Args, cmd.Env = append(cmd.Args, script), append(n.Environment(), "PATH=/usr/sbin:/sbin:/usr/bin:/bin:"+Bin())
	out, err := h.Run(cmd)
	Check(t, err)
	return out
}
