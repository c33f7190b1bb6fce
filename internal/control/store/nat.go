package store

import (
	"context"
	"net"
	"net/netip"
)

// NAT is the two addresses of a server on this machine that is behind one-to-one NAT. The zero value is none.
type NAT struct {
	Public  netip.Addr `json:"public"`
	Private netip.Addr `json:"private"`
}

// Inside returns where this machine reaches an address. Few NATs send a machine's packets back to itself.
func (n NAT) Inside(addr netip.Addr) netip.Addr {
	if addr == n.Public {
		return n.Private
	}
	return addr
}

func (n NAT) dial(ctx context.Context, address string) (net.Conn, error) {
	if at, err := netip.ParseAddrPort(address); err == nil {
		address = netip.AddrPortFrom(n.Inside(at.Addr()), at.Port()).String()
	}
	return new(net.Dialer).DialContext(ctx, "tcp", address)
}
