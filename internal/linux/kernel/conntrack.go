package kernel

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"twill/svc"
)

// A Flow is a connection whose destination the node has changed.
type Flow struct {
	Client   netip.AddrPort `json:"client"`
	Frontend svc.Frontend   `json:"frontend"`
	Endpoint netip.AddrPort `json:"endpoint"`
	// Open is false for a TCP connection that is not, or no longer, established.
	Open bool `json:"open"`
}

// Flows lists conntrack's translated connections.
func Flows() ([]Flow, error) {
	var flows []Flow
	for _, family := range []netlink.InetFamily{unix.AF_INET, unix.AF_INET6} {
		list, err := netlink.ConntrackTableList(netlink.ConntrackTable, family)
		if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
			return nil, fmt.Errorf("list the tracked connections: %w", err)
		}
		for _, c := range list {
			protocol, ok := svc.ProtocolOf(c.Forward.Protocol)
			tcp, isTCP := c.ProtoInfo.(*netlink.ProtoInfoTCP)
			f := Flow{
				Client:   netip.AddrPortFrom(Addr(c.Forward.SrcIP), c.Forward.SrcPort),
				Frontend: svc.Frontend{Addr: netip.AddrPortFrom(Addr(c.Forward.DstIP), c.Forward.DstPort), Protocol: protocol},
				Endpoint: netip.AddrPortFrom(Addr(c.Reverse.SrcIP), c.Reverse.SrcPort),
				Open:     !isTCP || tcp.State == nl.TCP_CONNTRACK_ESTABLISHED,
			}
			if ok && f.Endpoint != f.Frontend.Addr {
				flows = append(flows, f)
			}
		}
	}
	return flows, nil
}

// A Fill is how full one of the kernel's tables is.
type Fill struct{ Entries, Limit int }

// ConntrackFill returns that of this namespace's tracked connections.
func ConntrackFill() (Fill, error) {
	entries, err := Sysctl("net/netfilter/nf_conntrack_count").Get()
	limit, failure := Sysctl("net/netfilter/nf_conntrack_max").Get()
	return Fill{entries, limit}, errors.Join(err, failure)
}

// ConntrackInsertFailures counts the packets that were lost because two of them raced to make one entry.
func ConntrackInsertFailures() (total uint64, err error) {
	const getStatsPerCPU, insertFailed = 4, 9
	request := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_CTNETLINK<<8|getStatsPerCPU, unix.NLM_F_DUMP)
	request.AddData(new(nl.Nfgenmsg))
	messages, err := request.Execute(unix.NETLINK_NETFILTER, 0)
	for _, m := range messages {
		if value := attributes(m, nl.SizeofNfgenmsg)[insertFailed]; len(value) == 4 {
			total += uint64(binary.BigEndian.Uint32(value))
		}
	}
	return total, err
}

// attributes returns those that follow a message's header, by type.
func attributes(message []byte, header int) map[uint16][]byte {
	body := message[min(header, len(message)):]
	// What cannot be read is missing. The library panics on a last attribute without its padding.
	list, _ := nl.ParseRouteAttr(append(slices.Clip(body), make([]byte, -len(body)&(unix.NLA_ALIGNTO-1))...))
	values := map[uint16][]byte{}
	for _, a := range list {
		values[a.Attr.Type&nl.NLA_TYPE_MASK] = a.Value
	}
	return values
}
