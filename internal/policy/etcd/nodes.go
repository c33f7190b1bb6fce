package etcd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"twill/subnet"
	leases "twill/subnet/etcd"
)

// A Node is one that holds a subnet, with what it does about network policy.
type Node struct {
	// ID is empty for a node that runs flannel, and its Name is its address.
	ID        subnet.NodeID
	Name      string
	Subnets   []netip.Prefix
	Support   subnet.PolicySupport
	Connected bool
}

// Nodes returns all that hold a subnet, by name.
func (s *Store) Nodes(ctx context.Context) ([]Node, error) {
	held, live, err := leases.New(s.store).Census(ctx)
	var nodes []Node
	for _, l := range held {
		name := cmp.Or(l.Node, l.Blocks[0].PublicIP.String())
		nodes = append(nodes, Node{ID: l.ID, Name: name, Subnets: l.Subnets(), Support: l.Policy, Connected: live[l.ID]})
	}
	slices.SortStableFunc(nodes, func(a, b Node) int { return cmp.Compare(a.Name, b.Name) })
	return nodes, err
}

// Shortfall says why the node enforces nothing, and the remedy. It is empty for one that enforces policy.
func (n Node) Shortfall() string {
	switch {
	case n.ID == "":
		return "it runs flannel; move it to twill"
	case n.Support == "":
		return "its release of twill has no network policy; upgrade it, or remove it with `twill node remove`"
	case n.Support != subnet.PolicyOn:
		return "it has network policy turned off, or runs the userspace engine; " +
			"start it with --network-policy on and --services nftables, ipvs or off"
	}
	return ""
}

// CheckEnforced names each node that would not enforce a policy.
func CheckEnforced(nodes []Node) error {
	var errs []error
	for _, n := range nodes {
		if shortfall := n.Shortfall(); shortfall != "" {
			errs = append(errs, fmt.Errorf("node %q cannot enforce a policy: %s", n.Name, shortfall))
		}
	}
	return errors.Join(errs...)
}
