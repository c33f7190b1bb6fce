package localapi

import (
	"errors"
	"net/netip"
	"net/url"
	"strconv"
)

// PathVerdict takes a Question, and answers with a Verdict.
const PathVerdict = "/v1/verdict"

// A Question is a connection as network policy sees it.
type Question struct {
	Client netip.Addr
	Server netip.AddrPort
	// Protocol is tcp, udp or sctp.
	Protocol string
	// FromOwnNode says that the client is the server's node.
	FromOwnNode bool
}

// Encode returns the question as a URL's query.
func (q Question) Encode() string {
	return url.Values{"client": {q.Client.String()}, "server": {q.Server.String()}, "protocol": {q.Protocol}, "own": {strconv.FormatBool(q.FromOwnNode)}}.Encode()
}

// DecodeQuestion is the inverse of Encode.
func DecodeQuestion(values url.Values) (Question, error) {
	q := Question{Protocol: values.Get("protocol"), FromOwnNode: values.Get("own") == "true"}
	var errs [2]error
	q.Client, errs[0] = netip.ParseAddr(values.Get("client"))
	q.Server, errs[1] = netip.ParseAddrPort(values.Get("server"))
	return q, errors.Join(errs[:]...)
}

// A Verdict is what the policies that a node knows make of a connection.
type Verdict struct {
	// Enforced is false where the node enforces no policy, or does not know them.
	Enforced bool `json:"enforced"`
	// Egress is the client's, and Ingress the server's. An end that is no pod has none.
	Egress  *Ruling `json:"egress,omitempty"`
	Ingress *Ruling `json:"ingress,omitempty"`
}

// A Ruling is one pod's part in a verdict.
type Ruling struct {
	Pod    string `json:"pod"`
	Denied bool   `json:"denied"`
	Reason string `json:"reason"`
	// Policies holds the one whose rule has decided, or all that isolate the pod.
	Policies []string `json:"policies,omitempty"`
	// Admission is a NetworkPolicy that would admit what isolation denies, as JSON.
	Admission string `json:"admission,omitempty"`
}

// Policy is how network policy stands on a node.
type Policy struct {
	// Count is that of the policies which the node knows.
	Count    int  `json:"count"`
	Enforced bool `json:"enforced"`
	// Denials holds the node's pods that have had any.
	Denials []Denials `json:"denials,omitempty"`
}

// Denials counts the packets that policy has dropped on their way to a pod, and from it.
type Denials struct {
	Pod     string `json:"pod"`
	Ingress uint64 `json:"ingress"`
	Egress  uint64 `json:"egress"`
}
