package review

import (
	"net/netip"
	"slices"
	"strings"

	"twill/internal/ipmath"
	"twill/internal/linux/conntrack"
	"twill/internal/policy"
	"twill/svc"
)

// A Node is the one whose connections are judged.
type Node struct {
	Addrs   []netip.Addr
	Subnets []netip.Prefix
}

// A Cut is an open connection that a change would end.
type Cut struct {
	Protocol svc.Protocol   `json:"protocol"`
	Client   netip.AddrPort `json:"client"`
	Server   netip.AddrPort `json:"server"`
	// ClientPod and ServerPod are empty where that end is no pod.
	ClientPod string `json:"clientPod,omitempty"`
	ServerPod string `json:"serverPod,omitempty"`
	// Direction is the one that denies it, by Policies: one with a rule that denies, or all that isolate the pod.
	Direction string   `json:"direction"`
	Policies  []string `json:"policies"`
}

// Reason says which end denies the connection, and by what.
func (c Cut) Reason() string { return c.Direction + " of " + strings.Join(c.Policies, ", ") }

// Cuts reports whether a connection that one cluster allows is denied in another.
func (n Node) Cuts(before, after *Cluster, conn conntrack.Connection) (Cut, bool) {
	verdict := n.judge(after, conn)
	if verdict.Allowed() || !n.judge(before, conn).Allowed() {
		return Cut{}, false
	}
	way := policy.Ingress
	if verdict[policy.Egress].Denied {
		way = policy.Egress
	}
	cut := Cut{Protocol: conn.Protocol, Client: conn.Client, Server: conn.Server, Direction: way.String()}
	if pod := after.compiler.PodAt(conn.Client.Addr()); pod != nil {
		cut.ClientPod = pod.String()
	}
	if pod := after.compiler.PodAt(conn.Server.Addr()); pod != nil {
		cut.ServerPod = pod.String()
	}
	if decider := verdict[way].Policy; decider != nil {
		cut.Policies = []string{decider.String()}
	}
	for _, p := range verdict[way].IsolatedBy {
		cut.Policies = append(cut.Policies, p.String())
	}
	return cut, true
}

func (n Node) judge(c *Cluster, conn conntrack.Connection) policy.Verdict {
	local := ipmath.Within(n.Subnets, conn.Server.Addr())
	asked := policy.Connection{
		Client:      conn.Client.Addr(),
		Server:      conn.Server.Addr(),
		Protocol:    conn.Protocol,
		Port:        conn.Server.Port(),
		FromOwnNode: local && slices.Contains(n.Addrs, conn.Client.Addr()),
	}
	verdict := c.compiler.Judge(asked)
	if !local && conn.Source != asked.Client {
		// The server's node judges the source that it gets.
		asked.Client = conn.Source
		verdict[policy.Ingress] = c.compiler.Judge(asked)[policy.Ingress]
	}
	return verdict
}
