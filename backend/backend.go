// Package backend models the transport that carries pod traffic from node to node.
package backend

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net/netip"

	"twill/internal/node/layout"
	"twill/internal/reconcile/repair"
	"twill/subnet"
)

// ErrSomePeers marks a failure that leaves the node's own device, and its other peers, working.
var ErrSomePeers = errors.New("some peers cannot be reached")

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
	// Run forwards packets, where the kernel does not, until the context ends or its device goes.
	// It leaves devices and routes in place, and may be called again.
	Run(context.Context) error
}

// Options is what every backend is made from.
type Options struct {
	Network  subnet.Config
	Underlay Underlay
	// Previous is the lease that this node last published, if it had one.
	Previous subnet.Lease
	Log      *slog.Logger
	// Witness is asked before Sync writes an object. Sync leaves a refused one as it is, and fails, with
	// repair.ErrHeld, only for a device that is missing or down.
	Witness repair.Witness
	// CallerRoutes says that the caller keeps the routes to the peers, which it gets from Router. The backend
	// then keeps only its devices and their entries, and reads nothing of Network but its Backend.
	CallerRoutes bool
	// Incomplete, if set, is asked by Sync whether its peers may lack some, as those from a saved file may. Sync then
	// removes no peer that it finds in the kernel.
	Incomplete func() bool
	// Drifted, if set, asks for a Sync after a change that the kernel does not announce.
	Drifted func()
	// Paths says where a backend keeps its own files, and finds flannel's.
	Paths layout.Paths
}

// MayPrune reports whether a Sync may remove the peers that it is not given.
func (o Options) MayPrune() bool { return o.Incomplete == nil || !o.Incomplete() }

// A Router is a Backend that says how a peer's subnet is routed, so that one caller can keep the routes of
// several backends.
type Router interface {
	// Route is called after Sync, also one that failed, and from the same goroutine. A peer for which it
	// fails must be left with no route at all.
	Route(peer subnet.Block) (Route, error)
}

// A Route says where the packets for a peer's subnet go.
type Route struct {
	// Link is an interface's index.
	Link    int
	Gateway netip.Addr
	// OnLink takes Gateway to be a neighbour on Link although no address of Link says so.
	OnLink bool
	// MTU, if set, is below the link's.
	MTU int
}

// A DropCounter is a Backend that forwards packets itself, and counts those that it drops, by reason.
type DropCounter interface {
	Drops() map[string]uint64
}

// A Segmenter is a Backend that does best with a limit on the packets that a pod sends as one.
type Segmenter interface {
	MaxSegments() int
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

// PodMTU returns the size of the largest packet that every uplink can carry once a tunnel has
// added an IP header and overhead bytes to it. An overhead of 0 stands for no tunnel.
func (o Options) PodMTU(overhead int) (int, error) {
	mtu := math.MaxUint16
	for family, uplink := range o.Underlay {
		header := map[subnet.Family]int{subnet.IPv4: 20, subnet.IPv6: 40}[family]
		if overhead == 0 {
			header = 0
		}
		mtu = min(mtu, min(cmp.Or(o.Network.Backend.MTU, uplink.MTU), uplink.MTU)-header-overhead)
	}
	const leastIPv6 = 1280
	if _, ok := o.Underlay[subnet.IPv6]; ok && mtu < leastIPv6 {
		return 0, fmt.Errorf("pods would get an MTU of %d, and IPv6 needs %d; raise the uplink's MTU or Backend.MTU", mtu, leastIPv6)
	}
	return mtu, nil
}
