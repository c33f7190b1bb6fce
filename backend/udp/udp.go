// Package udp carries pod traffic in UDP datagrams that the daemon itself sends and receives. As in
// flannel, a datagram is one bare IP packet.
//
//	outbound: TUN queue -> split -> find the peer -> sendmmsg, with UDP segmentation
//	inbound:  recvmmsg, with UDP GRO -> check the sender -> coalesce -> TUN
//
// Only the peers' subnets are routed to the TUN device, so the kernel answers with ICMP for the
// rest of the network, for a spent TTL and for a packet over the MTU. The device outlives the
// process: while no daemon runs, packets are dropped but no route or connection ends.
package udp

import (
	"context"
	"encoding/json"
	"log/slog"
	"net/netip"
	"runtime"
	"sync"

	"golang.org/x/sync/errgroup"

	"twill/backend"
	"twill/backend/internal/routes"
	"twill/internal/ipmath"
	"twill/internal/kernel"
	"twill/internal/layout"
	"twill/internal/repair"
	"twill/subnet"
)

const (
	// overhead is the UDP header.
	overhead = 8
	// maxQueues keeps a large machine from spending memory on queues that a link cannot fill.
	maxQueues = 16
)

// Backend implements backend.Backend.
type Backend struct {
	underlay backend.Underlay
	port     uint16
	mtu      int
	log      *slog.Logger
	witness  repair.Witness
	routes   *routes.Table
	peers    peerTable
	// index is the device's, as of the last Sync.
	index int
	// attaching keeps the descriptor that creates the device from being open while the queues
	// attach: the first descriptor fixes the packet format for all.
	attaching sync.Mutex
}

// New checks the options and changes nothing.
func New(o backend.Options) (*Backend, error) {
	mtu, err := o.PodMTU(overhead)
	if err != nil {
		return nil, err
	}
	b := &Backend{underlay: o.Underlay, port: o.Network.Backend.Port, mtu: mtu, log: o.Log, witness: o.Witness}
	b.routes = routes.New(o, func(subnet.Block) (kernel.Route, error) { return kernel.Route{Link: b.index}, nil })
	return b, nil
}

// MTU returns the size of the largest packet that fits a datagram.
func (b *Backend) MTU() int { return b.mtu }

// Data returns nil: peers need only the node's address.
func (*Backend) Data(subnet.Family) json.RawMessage { return nil }

// Sync makes the kernel hold the device, and both it and the proxy know exactly these peers.
func (b *Backend) Sync(self subnet.Lease, peers []subnet.Block) error {
	b.peers.replace(self.Subnets(), peers)
	b.attaching.Lock()
	link, err := ensureDevice()
	b.attaching.Unlock()
	if err != nil {
		return err
	}
	b.index = link.Attrs().Index
	if err := kernel.Raise(link, b.mtu, b.witness); err != nil {
		return err
	}
	var addrs []netip.Prefix
	for _, own := range self.Subnets() {
		addrs = append(addrs, ipmath.Host(own.Addr()))
	}
	if err := kernel.SyncAddresses(link, addrs, b.witness); err != nil {
		return err
	}
	return b.routes.Sync(peers)
}

// Update replaces the peers in gone by those in come.
func (b *Backend) Update(gone, come []subnet.Block) error {
	b.peers.update(gone, come)
	return b.routes.Update(gone, come)
}

// Run forwards packets until the context ends or the device goes.
func (b *Backend) Run(ctx context.Context) error {
	count := min(runtime.GOMAXPROCS(0), maxQueues)
	sockets, err := listen(b.underlay, b.port, count)
	if err != nil {
		return err
	}
	defer sockets.close()
	b.attaching.Lock()
	device, err := attach(count, count*len(b.underlay))
	b.attaching.Unlock()
	if err != nil {
		return err
	}
	defer device.close()
	b.log.Info("forwarding through TUN", "device", layout.TUN, "queues", count,
		"tunOffloads", device.refusal == nil, "udpOffloads", sockets.offloads(), "refusal", device.refusal)

	g, running := errgroup.WithContext(ctx)
	for i, queue := range device.readers {
		g.Go(func() error { return newOutbound(&b.peers, sockets[i], b.port, b.mtu).run(queue) })
	}
	for i, s := range sockets.all() {
		g.Go(func() error { return newInbound(&b.peers, device.writers[i]).run(s) })
	}
	<-running.Done()
	device.close()
	sockets.close()
	if err := g.Wait(); ctx.Err() == nil {
		return err
	}
	return nil
}
