// Package localapi is the protocol of the daemon's socket: JSON over HTTP. The CNI binary links
// it, so it stays free of heavy imports. Plugin and daemon may be one release apart: fields are
// only ever added.
package localapi

import "net/netip"

// PathNetwork answers with a Network while the daemon is ready for pods, and otherwise with
// status 503 and an Error.
const PathNetwork = "/v1/network"

// PathHostPorts is followed by the name of a pod's veth. The daemon reads the pod records again,
// and answers once that pod's host ports work, or with an Error that says why they cannot.
const PathHostPorts = "/v1/hostports/"

// Network is what the plugin must know to wire a pod. Each list has an entry for every enabled
// family, IPv4 first.
type Network struct {
	// Subnets are this node's.
	Subnets []netip.Prefix `json:"subnets"`
	// Networks are the whole cluster's.
	Networks []netip.Prefix `json:"networks"`
	MTU      int            `json:"mtu"`
}

// Error is the body of every answer whose status is not 200.
type Error struct {
	Reason string `json:"reason"`
	// Starting says that nothing is wrong yet, so that it is worth waiting a moment.
	Starting bool `json:"starting,omitempty"`
}

func (e *Error) Error() string { return e.Reason }
