package kernel

import (
	"errors"
	"net/netip"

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

// A Fill is how full one of the kernel's tables is.
type Fill struct{ Entries, Limit int }

// ConntrackFill returns that of this namespace's tracked connections.
func ConntrackFill() (Fill, error) {
	entries, err := Sysctl("net/netfilter/nf_conntrack_count").Get()
	limit, failure := Sysctl("net/netfilter/nf_conntrack_max").Get()
	return Fill{entries, limit}, errors.Join(err, failure)
}
