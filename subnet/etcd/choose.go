package etcd

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"

	"twill/subnet"
)

// choose decides which lease a claim gets beside the leases in force. In each family that is the
// first that is free and fits of: the subnet that the store already gives the node, by its record
// or by flannel's lease on its address; the one that it had before; and one of the lowest few.
func choose(config subnet.Config, claim subnet.Claim, leases []subnet.Lease, few int) (subnet.Lease, error) {
	own := ownLease(claim.Lease, leases)
	var taken []netip.Prefix
	for _, l := range leases {
		if l.Key() != own.Key() {
			taken = append(taken, l.Subnets()...)
		}
	}
	lease := claim.Lease
	lease.Blocks = slices.Clone(lease.Blocks)
	for i, r := range config.Ranges {
		usable := func(p netip.Prefix) bool { return r.Holds(p) && !slices.ContainsFunc(taken, p.Overlaps) }
		block := &lease.Blocks[i]
		given, _ := own.Block(r.Family())
		switch pinned := claim.InUse && block.Subnet.IsValid(); {
		case pinned && !usable(block.Subnet):
			return lease, lost(r, block.Subnet, leases)
		case pinned:
		case usable(given.Subnet):
			block.Subnet = given.Subnet
		case !usable(block.Subnet):
			var err error
			if block.Subnet, err = pick(r, taken, few); err != nil {
				return lease, err
			}
		}
	}
	return lease, nil
}

// ownLease finds the node's lease among those in force, or returns the zero Lease.
func ownLease(self subnet.Lease, leases []subnet.Lease) subnet.Lease {
	var adopted subnet.Lease
	for _, l := range leases {
		if l.ID == self.ID {
			return l
		}
		if l.ID == "" && l.Blocks[0].PublicIP == self.Blocks[0].PublicIP && (len(adopted.Blocks) == 0 || l.Key() == self.Key()) {
			adopted = l
		}
	}
	return adopted
}

func pick(r subnet.Range, taken []netip.Prefix, few int) (netip.Prefix, error) {
	var free []netip.Prefix
	for p := range r.Free(taken) {
		if free = append(free, p); len(free) == few {
			break
		}
	}
	if len(free) == 0 {
		return netip.Prefix{}, fmt.Errorf("%w: every /%d from %s to %s is taken; widen the network with `twill network set`, or free one with `twill node remove`",
			subnet.ErrFull, r.First.Bits(), r.First.Addr(), r.Last.Addr())
	}
	return free[rand.N(len(free))], nil
}

func lost(r subnet.Range, had netip.Prefix, leases []subnet.Lease) error {
	const remedy = "stop this node's pods, and it takes another"
	for _, l := range leases {
		if r.Holds(had) && slices.ContainsFunc(l.Subnets(), had.Overlaps) {
			return fmt.Errorf("%w: the store gives %s to %s; %s", subnet.ErrLost, had, describe(l), remedy)
		}
	}
	return fmt.Errorf("%w: %s is not among the network's subnets, %s to %s; %s", subnet.ErrLost, had, r.First, r.Last, remedy)
}

func describe(l subnet.Lease) string {
	if !l.Blocks[0].PublicIP.IsValid() {
		return fmt.Sprintf("the node with the id %q, whose record cannot be read", l.ID)
	}
	if l.ID == "" {
		return fmt.Sprintf("the flannel node at %s", l.Blocks[0].PublicIP)
	}
	return fmt.Sprintf("node %q at %s", l.Node, l.Blocks[0].PublicIP)
}
