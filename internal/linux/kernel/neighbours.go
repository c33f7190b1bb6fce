package kernel

import (
	"encoding/binary"
	"fmt"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// NeighbourFill returns that of an address family's neighbour table, which all namespaces share.
// Permanent entries do not count against its limit.
func NeighbourFill(family int) (Fill, error) {
	const (
		header                  = 4 // struct ndtmsg
		thirdThreshold, summary = 4, 5
		entriesOffset           = 4 // in struct ndt_config
	)
	request := nl.NewNetlinkRequest(unix.RTM_GETNEIGHTBL, unix.NLM_F_DUMP)
	request.AddRawData([]byte{byte(family), 0, 0, 0})
	messages, err := request.Execute(unix.NETLINK_ROUTE, 0)
	if err != nil {
		return Fill{}, fmt.Errorf("read the neighbour table's size: %w", err)
	}
	var fill Fill
	for _, m := range messages {
		if a := attributes(m, header); len(a[thirdThreshold]) == 4 && len(a[summary]) >= entriesOffset+4 {
			fill = Fill{int(binary.NativeEndian.Uint32(a[summary][entriesOffset:])), int(binary.NativeEndian.Uint32(a[thirdThreshold]))}
		}
	}
	neighbours, err := Dump(func() ([]netlink.Neigh, error) { return netlink.NeighList(0, family) })
	for _, n := range neighbours {
		if n.State&netlink.NUD_PERMANENT != 0 {
			fill.Entries--
		}
	}
	return fill, err
}
