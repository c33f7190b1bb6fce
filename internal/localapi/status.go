package localapi

import (
	"net/netip"
	"time"
)

// PathStatus answers with a Status, whatever state the daemon is in.
const PathStatus = "/v1/status"

// PathStore answers with the daemon's settings for etcd, so that commands on a node need none.
const PathStore = "/v1/store"

// Status is the state of a node. What the daemon does not know yet is left out.
type Status struct {
	Node    string    `json:"node"`
	ID      string    `json:"id"`
	Version string    `json:"version"`
	Started time.Time `json:"started"`
	// Ready says that pods can start.
	Ready    bool      `json:"ready"`
	Problems []Problem `json:"problems"`

	Backend string         `json:"backend,omitempty"`
	Uplinks []Uplink       `json:"uplinks,omitempty"`
	Subnets []netip.Prefix `json:"subnets,omitempty"`
	MTU     int            `json:"mtu,omitempty"`
	Peers   int            `json:"peers"`
	Pods    int            `json:"pods"`

	Engine    string `json:"engine,omitempty"`
	Services  int    `json:"services"`
	Frontends int    `json:"frontends"`
	DNS       *DNS   `json:"dns,omitempty"`
}

// An Uplink is where the node's tunnel packets of one family leave.
type Uplink struct {
	Interface string     `json:"interface"`
	Address   netip.Addr `json:"address"`
	PublicIP  netip.Addr `json:"publicIP"`
}

// A Problem is something that is wrong on the node.
type Problem struct {
	Part    string `json:"part"`
	Message string `json:"message"`
	// Blocking says that it keeps the node from being ready.
	Blocking bool `json:"blocking"`
}
