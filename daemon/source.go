package daemon

import (
	"context"
	"net/netip"

	"twill/subnet"
	"twill/svc"
)

// A source is where the cluster's state is kept: etcd or Kubernetes. Each watch goes on until its
// context ends, and its report hears why the news is stale, and nil once it is not.
type source interface {
	// run does the source's own work for as long as the daemon runs.
	run(context.Context)
	watchNetwork(ctx context.Context, apply func(networkNews), report func(error))
	watchLeases(ctx context.Context, apply func(subnet.Update), report func(error))
	// place returns what the cluster says of this node.
	place() subnet.Place
	// addrs returns where the source is.
	addrs(context.Context) []netip.Addr
	// claim fails with a subnet.ErrUnreachable if the source did not answer.
	claim(context.Context, subnet.Config, subnet.Claim) (holding, error)
	// fits reports whether the source could have given a node a subnet.
	fits(subnet.Range, netip.Prefix) bool
	// ready hears that pods can start.
	ready()
	// feed returns what gives one session its services.
	feed(*session) feed
	// networkRemedy says how the network config is changed.
	networkRemedy() string
}

// networkNews is a network config, with the service networks if those are not in its text.
type networkNews struct {
	text     []byte
	services []netip.Prefix
}

// A holding is a lease that the source has granted.
type holding struct {
	lease subnet.Lease
	// hold returns when the lease must be claimed again. It fails if the connection does.
	hold func(context.Context) error
	// leave, if set, says that the daemon is stopping.
	leave func(context.Context)
}

// A feed gives a session's router its services.
type feed interface {
	watch(ctx context.Context, report func(error))
	// offline hears that no services will come for now, just before the router does.
	offline()
	// podsChanged hears that a pod may have come, gone or been given other labels.
	podsChanged()
	// current returns the endpoints of the services whose endpoints the node works out itself.
	current() map[svc.ID][]svc.Endpoint
	// warn hears of a service that the node does not fully serve.
	warn(svc.ID, string)
}
