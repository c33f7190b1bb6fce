// Package explain holds what a backend or an engine says of its own work, so that a diagnosis need not know any
// of them. An explanation needs no daemon, and changes nothing.
package explain

import (
	"net/netip"

	"twill/svc"
)

// A Tunnel is how a backend carries the pod traffic of one family to one peer.
type Tunnel struct {
	// Gateway is that of the route into the tunnel, if it has one.
	Gateway netip.Addr
	// IPProtocol is that of the tunnel's own packets, and To is where they go.
	IPProtocol uint8
	To         netip.AddrPort
	// BoundToUplink says that they leave by the uplink, whatever the routes say.
	BoundToUplink bool
	Encrypted     bool
	// Entries, if set, is the command that lists what the kernel holds for each peer. Lacks then says what is
	// missing there for a packet that is routed to a gateway, or returns "".
	Entries []string
	Lacks   func(gateway netip.Addr) string
}

// A Means is the way in which an engine takes hold of a connection.
type Means uint8

// The means.
const (
	// ByRules is DNAT to an endpoint, which the rules choose.
	ByRules Means = iota
	// ByProxy is DNAT to a socket of the daemon, which chooses an endpoint and calls it.
	ByProxy
	// ByBalancer is a mark that routes the packet into the node, where a part of the kernel chooses and translates.
	ByBalancer
)

// An Object is a thing in the kernel, with the words of the command that shows it.
type Object struct {
	Name    string
	Command []string
}

// A Translation is how an engine sends one route's connections to an endpoint.
type Translation struct {
	Engine    string
	Means     Means
	Scheduler string
	// Object holds the translation. It is left out with ByRules, where the rule that matches is known.
	Object Object
	// Balancer is set with ByBalancer.
	Balancer *Balancer
}

// A Balancer is a part of the kernel, other than the rules, that translates connections.
type Balancer struct {
	Name string
	// Delivery routes the marked packets to it, and Connection is where it remembers its choice.
	Delivery, Connection Object
	// Check returns the scheduler that the kernel uses, or how the kernel differs from the route.
	Check func() (scheduler string, _ error)
}

// An Engine explains a route for clients inside the cluster, or for those outside. It returns false if it leaves
// them to plain DNAT rules.
type Engine func(r *svc.Route, inside bool) (Translation, bool)
