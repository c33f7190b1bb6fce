// Package backend models the transport that carries pod traffic from node to node.
package backend

import (
	"context"
	"encoding/json"
	"log/slog"
	"net/netip"

	"twill/subnet"
)

// A Backend carries packets for other nodes' subnets to those nodes. Its constructor checks the
// options and changes nothing. Sync and Update are called from one goroutine, Sync first; the
// other methods may be called from any.
type Backend interface {
	// MTU returns the size of the largest packet that a pod may send.
	MTU() int
	// Data returns what peers must know to send to this node in one family, or nil.
	Data(subnet.Family) json.RawMessage
	// Sync reads the kernel and makes it hold this node's device and exactly these peers. It
	// attempts every step and joins the failures. Where nothing differs it writes nothing.
	Sync(self subnet.Lease, peers []subnet.Block) error
	// Update replaces the peers in gone by those in come, at a cost in proportion to their number.
	// A peer that changed is in both. After an error, the next call is Sync.
	Update(gone, come []subnet.Block) error
	// Run forwards packets, where the kernel does not, until the context ends. It leaves devices
	// and routes in place.
	Run(context.Context) error
}

// Options is what every backend is made from.
type Options struct {
	Network  subnet.Config
	Underlay Underlay
	// Previous is the lease that this node last published, if it had one.
	Previous subnet.Lease
	Log      *slog.Logger
}

// Underlay is how this node reaches the others, in each enabled family.
type Underlay map[subnet.Family]Uplink

// An Uplink is the interface and address that tunnel packets of one family leave from.
type Uplink struct {
	Name  string `json:"name"`
	Index int    `json:"index"`
	MTU   int    `json:"mtu"`
	// Addr is on the interface. PublicIP is what peers are told, and differs behind NAT.
	Addr     netip.Addr `json:"address"`
	PublicIP netip.Addr `json:"publicIP"`
}
