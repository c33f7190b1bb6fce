package kernel

import (
	"encoding/binary"
	"fmt"
	"slices"
	"strings"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"twill/internal/node/layout"
)

// A linkTable holds what Watch has learned of each link, by index.
type linkTable map[int]knownLink

type knownLink struct {
	name string
	kind string
	// recordName is the name, or the alternative name, that has the form of a pod record's.
	recordName string
	// wasPort says that the link has been a port of the bridge, and wasAddressed that it has had an address.
	wasPort, wasAddressed bool
}

// isPod goes by more than the name, which anyone may choose. An uplink has an address, and a pod's link never has.
func (l knownLink) isPod() bool {
	return l.kind == "veth" && !l.wasAddressed && (l.wasPort || l.recordName != "")
}

func (l knownLink) isVXLAN() bool { return l.kind == "vxlan" && layout.IsOverlay(l.name) }

// indexIn reads the link's index, which the messages of links, addresses, neighbours and queueing disciplines
// all have in one place.
func indexIn(message []byte) int {
	const offset = 4
	if len(message) < offset+4 {
		return 0
	}
	return int(binary.NativeEndian.Uint32(message[offset:]))
}

// load reads every link and address anew.
func (t linkTable) load() error {
	links, err := dumpMessages(unix.RTM_GETLINK, nl.NewIfInfomsg(unix.AF_UNSPEC))
	if err != nil {
		return fmt.Errorf("list links: %w", err)
	}
	addresses, err := dumpMessages(unix.RTM_GETADDR, nl.NewIfAddrmsg(unix.AF_UNSPEC))
	if err != nil {
		return fmt.Errorf("list addresses: %w", err)
	}
	present := map[int]bool{}
	// A port may be listed before its bridge, so the first round learns only which link that is for certain.
	for _, message := range slices.Concat(links, links) {
		t.learnLink(indexIn(message), attributes(message, unix.SizeofIfInfomsg))
		present[indexIn(message)] = true
	}
	for _, message := range addresses {
		t.learnAddress(message)
	}
	for index := range t {
		if !present[index] {
			delete(t, index)
		}
	}
	return nil
}

func dumpMessages(request int, header nl.NetlinkRequestData) ([][]byte, error) {
	return Dump(func() ([][]byte, error) {
		r := nl.NewNetlinkRequest(request, unix.NLM_F_DUMP)
		r.AddData(header)
		return r.Execute(unix.NETLINK_ROUTE, 0)
	})
}

// learnLink keeps what a message leaves out: those that a bridge sends of its ports have no kind.
func (t linkTable) learnLink(index int, values map[uint16][]byte) knownLink {
	l := t[index]
	l.name = unix.ByteSliceToString(values[unix.IFLA_IFNAME])
	if kind, ok := attributes(values[unix.IFLA_LINKINFO], 0)[unix.IFLA_INFO_KIND]; ok {
		l.kind = unix.ByteSliceToString(kind)
	}
	// Each alternative name lies between zero bytes: the last of its header, and its own end.
	names := append(strings.Split(string(values[unix.IFLA_PROP_LIST]), "\x00"), l.name)
	if i := slices.IndexFunc(names, layout.IsPodVeth); i >= 0 {
		l.recordName = names[i]
	}
	if master := values[unix.IFLA_MASTER]; len(master) == 4 {
		l.wasPort = l.wasPort || t[int(binary.NativeEndian.Uint32(master))].name == layout.Bridge
	}
	t[index] = l
	return l
}

// learnAddress leaves out the address that IPv6 gives to every link.
func (t linkTable) learnAddress(message []byte) {
	addr := Addr(attributes(message, unix.SizeofIfAddrmsg)[unix.IFA_ADDRESS])
	if addr.Is4() || !addr.IsLinkLocalUnicast() {
		l := t[indexIn(message)]
		l.wasAddressed = true
		t[indexIn(message)] = l
	}
}
