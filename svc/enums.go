package svc

import (
	"fmt"
	"strings"
)

// Protocol is a transport protocol. The default is TCP.
type Protocol uint8

// The protocols that a port may have.
const (
	TCP Protocol = iota
	UDP
	SCTP
)

// Number returns the protocol's number in an IP header.
func (p Protocol) Number() uint8 { return [...]uint8{TCP: 6, UDP: 17, SCTP: 132}[p] }

// ProtocolOf returns the protocol with a number in an IP header, if a port may have it.
func ProtocolOf(number uint8) (Protocol, bool) {
	for _, p := range [...]Protocol{TCP, UDP, SCTP} {
		if p.Number() == number {
			return p, true
		}
	}
	return 0, false
}

// Policy says which nodes' endpoints may serve a frontend.
type Policy uint8

// The traffic policies.
const (
	// Cluster uses the endpoints of every node.
	Cluster Policy = iota
	// Local uses those of the node that the connection arrives at.
	Local
)

// State says which connections an endpoint may be given.
type State uint8

// The states of an endpoint.
const (
	// Ready takes new connections.
	Ready State = iota
	// Draining keeps the flows that it has and takes no new ones.
	Draining
	// Unready takes nothing, and its UDP flows move away.
	Unready
	// Terminating keeps its flows, and takes new ones only while no endpoint is ready.
	Terminating
)

// Preference asks for endpoints near the client, where there are any.
type Preference uint8

// The preferences.
const (
	Anywhere Preference = iota
	SameZone
	// SameNode falls back to SameZone.
	SameNode
)

// Scheduler picks the endpoint of a new connection. All but the default and Random are named as
// IPVS names them.
type Scheduler uint8

// The schedulers.
const (
	// DefaultScheduler is the engine's own way to spread connections by weight.
	DefaultScheduler Scheduler = iota
	Random
	RoundRobin
	WeightedRoundRobin
	LeastConnection
	WeightedLeastConnection
	LocalityLeastConnection
	LocalityLeastConnectionReplicated
	DestinationHash
	SourceHash
	ShortestExpectedDelay
	NeverQueue
	Maglev
	Failover
	Overflow
	TwoChoices
)

// Kind says why a frontend exists.
type Kind uint8

// The kinds of frontend.
const (
	ClusterIP Kind = iota
	NodePort
	ExternalIP
	LoadBalancer
	HostPort
)

var (
	kinds       = enum[Kind]{"kind", []string{"cluster-ip", "node-port", "external-ip", "load-balancer", "host-port"}}
	protocols   = enum[Protocol]{"protocol", []string{"tcp", "udp", "sctp"}}
	policies    = enum[Policy]{"traffic policy", []string{"cluster", "local"}}
	states      = enum[State]{"endpoint state", []string{"ready", "draining", "unready", "terminating"}}
	preferences = enum[Preference]{"preference", []string{"anywhere", "zone", "node"}}
	schedulers  = enum[Scheduler]{"scheduler", []string{
		"default", "random", "rr", "wrr", "lc", "wlc", "lblc", "lblcr", "dh", "sh", "sed", "nq", "mh", "fo", "ovf", "twos",
	}}
)

func (k Kind) String() string       { return kinds.name(k) }
func (p Protocol) String() string   { return protocols.name(p) }
func (p Policy) String() string     { return policies.name(p) }
func (s State) String() string      { return states.name(s) }
func (p Preference) String() string { return preferences.name(p) }
func (s Scheduler) String() string  { return schedulers.name(s) }

// MarshalText returns the kind's name.
func (k Kind) MarshalText() ([]byte, error) { return []byte(k.String()), nil }

// MarshalText returns the protocol's name.
func (p Protocol) MarshalText() ([]byte, error) { return []byte(p.String()), nil }

// MarshalText returns the policy's name.
func (p Policy) MarshalText() ([]byte, error) { return []byte(p.String()), nil }

// MarshalText returns the state's name.
func (s State) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// MarshalText returns the preference's name.
func (p Preference) MarshalText() ([]byte, error) { return []byte(p.String()), nil }

// MarshalText returns the scheduler's name.
func (s Scheduler) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// UnmarshalText reads a kind's name in any letter case.
func (k *Kind) UnmarshalText(text []byte) error { return kinds.parse(k, text) }

// UnmarshalText reads a protocol's name in any letter case.
func (p *Protocol) UnmarshalText(text []byte) error { return protocols.parse(p, text) }

// UnmarshalText reads a policy's name in any letter case.
func (p *Policy) UnmarshalText(text []byte) error { return policies.parse(p, text) }

// UnmarshalText reads a state's name in any letter case.
func (s *State) UnmarshalText(text []byte) error { return states.parse(s, text) }

// UnmarshalText reads a preference's name in any letter case.
func (p *Preference) UnmarshalText(text []byte) error { return preferences.parse(p, text) }

// UnmarshalText reads a scheduler's name in any letter case.
func (s *Scheduler) UnmarshalText(text []byte) error { return schedulers.parse(s, text) }

// enum holds the names of a type's constants, in their order.
type enum[T ~uint8] struct {
	kind  string
	names []string
}

func (e enum[T]) name(v T) string {
	if int(v) >= len(e.names) {
		return fmt.Sprintf("%s(%d)", e.kind, uint8(v))
	}
	return e.names[v]
}

func (e enum[T]) parse(into *T, text []byte) error {
	for i, name := range e.names {
		if strings.EqualFold(name, string(text)) {
			*into = T(i)
			return nil
		}
	}
	return fmt.Errorf("unknown %s %q; use one of %s", e.kind, text, strings.Join(e.names, ", "))
}
