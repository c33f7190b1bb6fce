package etcd

import (
	"cmp"
	"errors"
	"net/netip"
	"slices"

	"twill/internal/node/statefile"
	"twill/svc"
)

var ledgerFormat = statefile.Format[ledger]{Version: 1}

// errUnsure reports that the ledger cannot settle a write, so that all services must be read.
var errUnsure = errors.New("the ledger of allocations does not say")

// maxRuns bounds each list of a ledger. The gaps after that many runs count as held.
const maxRuns = 256

// A ledger spares a write from reading every service. It is the value of the key that each
// allocation rewrites, and it covers all that is held. It may cover more, such as what a deleted
// service had, so it can only prove that something is free.
//
// A release that keeps no ledger erases it with each allocation, and the next write makes it anew.
type ledger struct {
	// Services is how many there were at most. A store with more has been written to by other means.
	Services int                         `json:"services,omitempty"`
	IPv4     runs[netip.Addr]            `json:"ipv4,omitempty"`
	IPv6     runs[netip.Addr]            `json:"ipv6,omitempty"`
	Ports    map[svc.Protocol]runs[port] `json:"nodePorts,omitempty"`
}

// decodeLedger returns nil unless a value is a ledger that can be trusted in a store of so many services.
func decodeLedger(value []byte, services int) *ledger {
	l, err := ledgerFormat.Decode(value)
	if err != nil || l.Services == 0 || l.Services < services {
		return nil
	}
	return &l
}

func (l *ledger) covers(h holding) bool {
	switch {
	case h.addr.Is4():
		return l.IPv4.contain(h.addr)
	case h.addr.Is6():
		return l.IPv6.contain(h.addr)
	}
	return l.Ports[h.protocol].contain(port(h.port))
}

// firstFree returns the lowest address, from one on, that the ledger does not cover.
func (l *ledger) firstFree(from netip.Addr) netip.Addr {
	if from.Is4() {
		return l.IPv4.firstFree(from)
	}
	return l.IPv6.firstFree(from)
}

// with returns a ledger that also covers some holdings.
func (l *ledger) with(held map[holding]svc.ID, services int) ledger {
	next := ledger{Services: services, IPv4: slices.Clone(l.IPv4), IPv6: slices.Clone(l.IPv6)}
	next.Ports = map[svc.Protocol]runs[port]{}
	for protocol, ports := range l.Ports {
		next.Ports[protocol] = slices.Clone(ports)
	}
	for h := range held {
		switch {
		case h.addr.Is4():
			next.IPv4 = append(next.IPv4, [2]netip.Addr{h.addr, h.addr})
		case h.addr.Is6():
			next.IPv6 = append(next.IPv6, [2]netip.Addr{h.addr, h.addr})
		case h.port != 0:
			next.Ports[h.protocol] = append(next.Ports[h.protocol], [2]port{port(h.port), port(h.port)})
		}
	}
	next.IPv4, next.IPv6 = next.IPv4.merged(), next.IPv6.merged()
	for protocol, ports := range next.Ports {
		next.Ports[protocol] = ports.merged()
	}
	return next
}

// A port is a number with the methods that runs need.
type port int

func (p port) Compare(other port) int { return cmp.Compare(p, other) }
func (p port) Next() port             { return p + 1 }

type countable[T any] interface {
	comparable
	Compare(T) int
	Next() T
}

// runs holds the first and the last of each stretch of consecutive values, in order.
type runs[T countable[T]] [][2]T

func (r runs[T]) contain(value T) bool { return r.firstFree(value) != value }

// firstFree returns the lowest value, from one on, that no run holds.
func (r runs[T]) firstFree(from T) T {
	i, _ := slices.BinarySearchFunc(r, from, func(run [2]T, value T) int { return run[1].Compare(value) })
	if i < len(r) && r[i][0].Compare(from) <= 0 {
		return r[i][1].Next()
	}
	return from
}

// merged sorts runs, and joins those that touch and those past maxRuns.
func (r runs[T]) merged() (joined runs[T]) {
	slices.SortFunc(r, func(a, b [2]T) int { return a[0].Compare(b[0]) })
	for _, run := range r {
		if len(joined) == 0 {
			joined = append(joined, run)
			continue
		}
		last := &joined[len(joined)-1][1]
		apart := run[0].Compare(*last) > 0 && run[0] != (*last).Next()
		if apart && len(joined) < maxRuns {
			joined = append(joined, run)
		} else if run[1].Compare(*last) > 0 {
			*last = run[1]
		}
	}
	return joined
}
