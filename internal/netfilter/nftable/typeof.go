package nftable

import (
	"bytes"
	"slices"

	"github.com/google/nftables/expr"
	"github.com/google/nftables/userdata"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// nft has no name for the type of a random number, a hash or some raw bytes. It can load a map that is keyed by one
// only if the map is declared with `typeof`, which it keeps in the set's user data as a tree of expressions.

// nft's numbers for the kinds of expression.
const (
	payloadExpression = 7
	metaExpression    = 9
	concatExpression  = 13
	numgenExpression  = 23
)

// A Term is an expression as nft notes it in a declaration.
type Term []byte

// The terms that twill's maps are declared with. The numbers in a header's field are nft's for the two.
var (
	Daddr4Term   = expression(payloadExpression, HostOrder(12), HostOrder(12))
	Daddr6Term   = expression(payloadExpression, HostOrder(13), HostOrder(9))
	DportTerm    = expression(payloadExpression, HostOrder(11), HostOrder(2))
	ProtocolTerm = expression(metaExpression, HostOrder(uint32(expr.MetaKeyL4PROTO)))
	PriorityTerm = expression(metaExpression, HostOrder(uint32(expr.MetaKeyPRIORITY)))
	// NumberTerm stands for a random number or a hash, of any range.
	NumberTerm = expression(numgenExpression, HostOrder(unix.NFT_NG_RANDOM), HostOrder(2), HostOrder(0))
)

// BytesTerm is some bytes of the network header.
func BytesTerm(offset, length uint32) Term {
	const none, networkHeader = 0, 2
	return expression(payloadExpression,
		HostOrder(none), HostOrder(none), HostOrder(networkHeader), HostOrder(8*offset), HostOrder(8*length))
}

// Concat puts terms side by side.
func Concat(terms ...Term) Term { return expression(concatExpression, terms...) }

// Declare returns the Declaration of a map.
func Declare(key, data Term) string {
	declaration := userdata.Append(nil, userdata.NFTNL_UDATA_SET_KEY_TYPEOF, key)
	return string(userdata.Append(declaration, userdata.NFTNL_UDATA_SET_DATA_TYPEOF, data))
}

func expression(kind uint32, parts ...Term) Term {
	return numbered(HostOrder(kind), numbered(parts...))
}

// numbered gives each value its index as its type.
func numbered(values ...Term) (all Term) {
	for i, value := range values {
		all = userdata.Append(all, userdata.Type(i), value)
	}
	return all
}

// A declaringSocket turns the comment of a new set into its whole user data. The library has no other way to pass
// on a declaration, and twill gives no set a real comment.
type declaringSocket struct{ socket }

func (s declaringSocket) SendMessages(messages []netlink.Message) error {
	const newSet = unix.NFNL_SUBSYS_NFTABLES<<8 | unix.NFT_MSG_NEWSET
	for i := range messages {
		if messages[i].Header.Type != newSet {
			continue
		}
		if err := declare(&messages[i]); err != nil {
			return err
		}
	}
	return s.socket.SendMessages(messages)
}

func declare(m *netlink.Message) error {
	const header = 4
	attributes, err := netlink.UnmarshalAttributes(m.Data[header:])
	if err != nil {
		return err
	}
	i := slices.IndexFunc(attributes, func(a netlink.Attribute) bool { return a.Type == unix.NFTA_SET_USERDATA })
	if i < 0 {
		return nil
	}
	comment := userdata.Get(attributes[i].Data, userdata.NFTNL_UDATA_SET_COMMENT)
	if comment == nil {
		return nil
	}
	attributes[i] = netlink.Attribute{Type: unix.NFTA_SET_USERDATA, Data: bytes.TrimSuffix(comment, []byte{0})}
	body, err := netlink.MarshalAttributes(attributes)
	m.Data = slices.Concat(m.Data[:header], body)
	m.Header.Length = uint32(unix.NLMSG_HDRLEN + len(m.Data))
	return err
}
