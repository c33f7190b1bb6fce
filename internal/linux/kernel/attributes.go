package kernel

import (
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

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

// Nested returns the attribute that a path of types leads to after a message's header, or nil.
func Nested(message []byte, header int, path ...uint16) []byte {
	for _, kind := range path {
		message, header = attributes(message, header)[kind], 0
	}
	return message
}
