package diagnose

import (
	"context"
	"slices"

	"twill/internal/linux/conntrack"
	"twill/internal/linux/kernel"
	"twill/internal/node/localapi"
)

// Flows lists the connections that this node has given to endpoints. Where conntrack leads only as far
// as the userspace engine's proxy, the daemon says the rest.
func (n *Node) Flows(ctx context.Context) ([]kernel.Flow, error) {
	flows, err := conntrack.Flows()
	if err != nil || n.Engine != "userspace" || !n.Running {
		return flows, err
	}
	proxied, err := localapi.Get[[]kernel.Flow](ctx, n.Paths.Socket(), localapi.PathProxied)
	return append(proxied, slices.DeleteFunc(flows, func(f kernel.Flow) bool { return slices.Contains(n.Self.Addrs, f.Endpoint.Addr()) })...), err
}
