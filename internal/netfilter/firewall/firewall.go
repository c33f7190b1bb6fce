// Package firewall is twill's one way into nftables. It names every hook priority and mark, keeps
// the table that all engines share, and builds each engine's own.
//
// Rules are few and depend on the node. Services are elements of sets, so a change to one costs
// the same however many there are. Every change is one transaction across all tables.
package firewall

import (
	"errors"
	"fmt"
	"math/bits"
	"net/netip"
	"slices"
	"strings"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"twill/svc"
)

// The hook priorities, in the order that a packet meets them.
const (
	prioritySources  = -110 // while the destination is still the frontend
	priorityDNAT     = -105 // ahead of what kube-proxy or portmap may have left at -100
	priorityGuard    = -90  // among the NAT chains, which all run at -100: after every DNAT
	priorityRemember = -99  // after them
	priorityOwn      = -99  // output: after DNAT, which routes afresh, and before IPVS
	priorityDeliver  = -98  // prerouting: only what no one has translated or refused
	priorityAdmit    = -200 // forward: before any host firewall
	priorityUnmark   = -200 // input, before IPVS at 99; output, before DNAT could follow the mark
	priorityIPVS     = 99   // input: the kernel's own
	priorityLeftover = 101  // input: what IPVS passed on
	prioritySNAT     = 99   // ahead of what flannel may have left at 100
	priorityAdmitted = 1000 // forward: after any host firewall
	priorityCount    = 1000 // input and postrouting: only what gets that far
)

// Where the kernel's IPVS translates replies.
const (
	priorityIPVSReply          = 98 // input
	priorityIPVSForwardedReply = 100
)

// sharedTable is the name of the table that all engines share, and the start of every other's.
const sharedTable = "twill"

// DefaultMarkMask is clear of the bits that kube-proxy, Calico, Cilium, portmap and Tailscale use.
const DefaultMarkMask = 0x70

// Marks are the bits that twill sets in a packet's mark. None is left on a packet that leaves.
type Marks struct {
	// Deliver routes a packet into the node, where IPVS takes it.
	Deliver uint32
	// Oversize routes a packet at the bridge, whose MTU makes the kernel answer "too big".
	Oversize uint32
	// Admit takes a service's packet through a foreign chain that drops by default.
	Admit uint32
}

// MarksIn takes the marks from a mask of three bits.
func MarksIn(mask uint32) (Marks, error) {
	const others = 0xffff0000 | 0x8000 | 0x4000
	if bits.OnesCount32(mask) != 3 || mask&others != 0 {
		return Marks{}, fmt.Errorf("%#x must have exactly three bits, none of them in %#x, which other programs use", mask, uint32(others))
	}
	next := func() uint32 {
		lowest := mask & -mask
		mask &^= lowest
		return lowest
	}
	return Marks{next(), next(), next()}, nil
}

// Config is what the rules depend on.
type Config struct {
	// Networks and Subnets have an entry for each enabled family, IPv4 first.
	Networks, Subnets []netip.Prefix
	ServiceNetworks   []netip.Prefix
	MTU               int
	Marks             Marks

	// Masquerade hides pods behind the node from all but the network and MasqueradeExcept.
	Masquerade       bool
	MasqueradeExcept []netip.Prefix
	FullyRandom      bool
	// LoopbackAnywhere says that route_localnet is on for every link, not only for the bridge.
	LoopbackAnywhere bool
	// CountBytes counts each frontend's packets and bytes, beside its connections.
	CountBytes bool
}

// A Firewall is a node's tables. It is for use by one goroutine.
type Firewall struct {
	config   Config
	families []family
	conn     *nftables.Conn
	tables   []*table
	// watch is nil unless someone follows what others do.
	watch   *Watch
	retired []svc.Frontend
}

// New opens nftables and changes nothing. The first Sync installs the tables.
func New(c Config) (*Firewall, error) {
	conn, err := connect()
	if err != nil {
		return nil, err
	}
	f := describe(c)
	f.conn = conn
	return f, nil
}

// describe returns the tables that every engine has, without a way to the kernel.
func describe(c Config) *Firewall {
	f := &Firewall{config: c}
	for i, network := range c.Networks {
		f.families = append(f.families, familyOf(network, c.Subnets[i]))
	}
	f.tables = []*table{f.shared()}
	f.AddDNAT("hostports", func(r *svc.Route) Translation {
		if r.Kind != svc.HostPort {
			return Translation{}
		}
		return Translation{Targets: r.Targets}
	})
	return f
}

func connect() (*nftables.Conn, error) {
	conn, err := nftables.New(nftables.AsLasting(), nftables.WithSockOptions(lendLowNumber, takeLargeTransactions))
	if err == nil {
		if _, err = conn.GetGen(); err != nil {
			err = errors.Join(err, conn.CloseLasting())
		}
	}
	if err != nil {
		return nil, explain("open nftables", err)
	}
	return conn, nil
}

// takeLargeTransactions does what the library does only for a socket without options. The sizes are limits, and take no memory.
func takeLargeTransactions(conn *netlink.Conn) error {
	const limit = 1 << 29
	return errors.Join(conn.SetWriteBuffer(limit), conn.SetReadBuffer(limit))
}

func explain(action string, err error) error {
	switch {
	case errors.Is(err, unix.EPERM):
		return fmt.Errorf("%s: %w; run as root, or with CAP_NET_ADMIN", action, unix.EPERM)
	case errors.Is(err, unix.EPROTONOSUPPORT), errors.Is(err, unix.EOPNOTSUPP), errors.Is(err, unix.ENOENT):
		// A failed transaction repeats its error for every later message.
		first, _, _ := strings.Cut(err.Error(), "\n")
		return fmt.Errorf("%s: %s; if this lasts, the kernel lacks a feature: twill needs Linux 5.10 with "+
			"nf_tables, nft_chain_nat, nft_nat, nft_masq, nft_ct, nft_fib_inet, nft_reject_inet, nft_numgen and nft_hash", action, first)
	}
	return fmt.Errorf("%s: %w", action, err)
}

// Close leaves the tables in the kernel.
func (f *Firewall) Close() { _ = f.conn.CloseLasting() }

// Sync reads the kernel and makes it hold the tables for exactly these routes. Tables of ours that
// belong to another engine go in the same transaction.
func (f *Firewall) Sync(routes []*svc.Route) error {
	// A failure may have left messages queued, or answers unread.
	conn, err := connect()
	if err != nil {
		return err
	}
	f.Close()
	f.conn = conn
	present, err := ourTables(conn)
	if err != nil {
		return err
	}
	return f.watch.around(conn, len(present) == 0, func() error {
		// They are listed again, now that no change to them can go unheard.
		if present, err = ourTables(conn); err != nil {
			return err
		}
		for _, t := range f.tables {
			if err := t.sync(conn, routes, present[t.Name]); err != nil {
				return explain("read table "+t.Name, err)
			}
			delete(present, t.Name)
		}
		for _, stale := range present {
			conn.DelTable(stale)
		}
		return f.commit(nil, routes)
	})
}

// Update replaces the routes in gone by those in come. After an error, the next call is Sync.
func (f *Firewall) Update(gone, come []*svc.Route) error {
	for _, t := range f.tables {
		if err := t.update(f.conn, gone, come); err != nil {
			return explain("update table "+t.Name, err)
		}
	}
	return f.commit(gone, come)
}

func (f *Firewall) commit(gone, come []*svc.Route) error {
	if err := f.conn.Flush(); err != nil {
		return explain("write the nftables rules", err)
	}
	for _, t := range f.tables {
		if t.committed != nil {
			if err := t.committed(f.conn, gone, come); err != nil {
				return explain("tidy table "+t.Name, err)
			}
		}
	}
	return nil
}

// Retired returns the frontends that a Sync has found in the kernel and removed, since the last
// call. They are those of services that went while no daemon ran.
func (f *Firewall) Retired() []svc.Frontend {
	retired := f.retired
	f.retired = nil
	return retired
}

func isOurs(table string) bool {
	suffix, ok := strings.CutPrefix(table, sharedTable)
	return ok && slices.Contains([]string{"", "-hostports", "-nftables", "-ipvs", "-userspace"}, suffix)
}

func ourTables(conn *nftables.Conn) (map[string]*nftables.Table, error) {
	all, err := conn.ListTablesOfFamily(nftables.TableFamilyINet)
	if err != nil {
		return nil, explain("list the nftables tables", err)
	}
	ours := map[string]*nftables.Table{}
	for _, t := range all {
		if isOurs(t.Name) {
			ours[t.Name] = t
		}
	}
	return ours, nil
}

// Remove deletes every table of ours, and our rules in other programs' chains.
func Remove() error {
	conn, err := connect()
	if err != nil {
		return err
	}
	f := &Firewall{conn: conn}
	defer f.Close()
	tables, err := ourTables(conn)
	if err != nil {
		return err
	}
	for _, t := range tables {
		conn.DelTable(t)
	}
	return errors.Join(f.commit(nil, nil), f.OpenForwarding(false), f.OpenLegacyForwarding(false))
}

// Probe reports whether nftables can be used.
func Probe() error {
	conn, err := connect()
	if err != nil {
		return err
	}
	return conn.CloseLasting()
}
