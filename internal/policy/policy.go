// Package policy is the model of network policy, and the compiler that works out what one node must enforce. It knows
// no store and no kernel.
//
// Kubernetes' NetworkPolicy and ClusterNetworkPolicy are one type here: the first is a policy of the middle tier,
// whose rules all accept.
package policy

import (
	"cmp"
	"fmt"
	"net/netip"

	"twill/svc"
)

// A Direction is as the pod that a policy picks sees a connection.
type Direction uint8

// The directions.
const (
	Ingress Direction = iota
	Egress
)

// Directions lists both.
var Directions = [...]Direction{Ingress, Egress}

func (d Direction) String() string { return [...]string{"ingress", "egress"}[d] }

// A Tier says when a policy is asked. They are declared in that order.
type Tier uint8

// The tiers.
const (
	Admin Tier = iota
	// Namespaced is the tier of every NetworkPolicy.
	Namespaced
	Baseline
)

func (t Tier) String() string { return [...]string{"Admin", "NetworkPolicy", "Baseline"}[t] }

// An Action is what a rule does with the connections that it matches.
type Action uint8

// The actions.
const (
	Accept Action = iota
	Deny
	// Pass skips the rest of the tier.
	Pass
)

func (a Action) String() string { return [...]string{"Accept", "Deny", "Pass"}[a] }

// An ID names a policy or a pod. A ClusterNetworkPolicy has no namespace.
type ID struct{ Namespace, Name string }

func (id ID) String() string {
	if id.Namespace == "" {
		return id.Name
	}
	return id.Namespace + "/" + id.Name
}

// Compare orders by namespace, and then by name.
func (id ID) Compare(other ID) int {
	return cmp.Or(cmp.Compare(id.Namespace, other.Namespace), cmp.Compare(id.Name, other.Name))
}

// A Policy is the rules for the pods that it picks. No one changes one that has been handed on.
type Policy struct {
	ID
	Tier Tier
	// Priority orders the policies of the Admin and Baseline tiers, lowest first.
	Priority int32
	Subject  PodSelector
	// Isolates says, by direction, that a subject denies what no rule of this tier accepts. Only the Namespaced tier
	// isolates, and its rules count only in a direction that it isolates.
	Isolates [2]bool
	// Rules holds those of each direction, as they are written.
	Rules [2][]Rule
}

func (p *Policy) countsFor(d Direction) bool { return p.Tier != Namespaced || p.Isolates[d] }

// A Rule matches a connection if any of its peers and any of its ports does.
type Rule struct {
	// Index is the rule's place in the document's list, from 0. Name is optional.
	Index  int
	Name   string
	Action Action
	// Peers matches every address if it is empty. A rule that can match nothing is left out of its policy.
	Peers []Peer
	// Ports matches every protocol and port if it is empty.
	Ports []Port
}

// A Peer is some addresses at a connection's other end. Exactly one field is set.
type Peer struct {
	Pods  *PodSelector
	Nodes *Selector
	Block *Block
}

// A Block is the addresses of a prefix, less some that lie within it.
type Block struct {
	CIDR   netip.Prefix
	Except []netip.Prefix
}

// A Port is a range of the server's ports in one protocol. All of them are 0 to 65535.
type Port struct {
	Protocol    svc.Protocol
	First, Last uint16
	// Name, if set, takes the place of the range. It is looked up, with the protocol, among the server pod's ports.
	Name string
}

func (p Port) String() string {
	switch {
	case p.Name != "":
		return fmt.Sprintf("%s/%s", p.Name, p.Protocol)
	case p.First == p.Last:
		return fmt.Sprintf("%d/%s", p.First, p.Protocol)
	}
	return fmt.Sprintf("%d-%d/%s", p.First, p.Last, p.Protocol)
}
