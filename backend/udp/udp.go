// Package udp carries pod traffic in UDP datagrams that the daemon itself sends and receives. As in
// flannel, a datagram is one bare IP packet.
//
//	outbound: TUN queue -> find the peer -> split -> sendmmsg, with UDP segmentation
//	inbound:  recvmmsg, with UDP GRO -> check the sender -> join -> TUN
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
	"twill/internal/linux/kernel"
	"twill/internal/node/layout"
	"twill/internal/reconcile/repair"
	"twill/subnet"
)

const (
	// overhead is the UDP header.
	overhead = 8
	// maxWorkers keeps a large machine from spending memory on more than a link can keep busy.
	maxWorkers = 8
	// queues is how many the device has. Two flows share one with a chance of one in so many.
	queues = 64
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
	making   sync.Mutex
	// index is the device's, as of the last Sync.
	index int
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

// MaxSegments implements backend.Segmenter. One packet more would cross the kernel alone.
func (b *Backend) MaxSegments() int { return min(maxSegments, maxPayload/b.mtu) }

// Data returns nil: peers need only the node's address.
func (*Backend) Data(subnet.Family) json.RawMessage { return nil }

// Sync makes the kernel hold the device, and both it and the proxy know exactly these peers.
func (b *Backend) Sync(self subnet.Lease, peers []subnet.Block) error {
	b.peers.replace(self.Subnets(), peers)
	link, err := b.ensureDevice()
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
	// The pods need cores too.
	workers := make([]worker, min(max(runtime.GOMAXPROCS(0)/2, 1), maxWorkers))
	for i := range workers {
		sockets, err := listen(b.underlay, b.port)
		defer closeSockets(sockets)
		if workers[i].sockets = sockets; err != nil {
			return err
		}
	}
	if _, err := b.ensureDevice(); err != nil {
		return err
	}
	device, err := attach(queues, len(workers))
	if err != nil {
		return err
	}
	defer device.close()
	for i, queue := range device.readers {
		w := &workers[i%len(workers)]
		w.queues = append(w.queues, queue)
	}
	b.log.Info("forwarding through TUN", "device", layout.TUN, "workers", len(workers), "tunOffloads", device.joins.TCP, "udpOffloads", workers[0].sockets[0].segments)

	g, running := errgroup.WithContext(ctx)
	for i, w := range workers {
		w.out, w.in = newOutbound(&b.peers, w.sockets, b.mtu), newInbound(&b.peers, device.joins, writerTo(device.writers[i]))
		g.Go(func() error { return w.run(running) })
	}
	if err := g.Wait(); ctx.Err() == nil {
		return err
	}
	return nil
}
