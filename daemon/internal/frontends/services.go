package frontends

import (
	"context"
	"net/netip"
	"reflect"
	"slices"

	"twill/internal/reconcile/loop"
	"twill/internal/reconcile/publish"
	"twill/svc"
)

// Loopback is the one address of 127.0.0.0/8 that serves ports. IPv6 cannot route its own.
var Loopback = netip.AddrFrom4([4]byte{127, 0, 0, 1})

// Services keeps the services' claims in a table. It chooses their endpoints in its own goroutine, so that a large
// service does not hold up the loop that programs the kernel.
type Services struct {
	table    *Table
	services *publish.Cursor[svc.ID, *svc.Service]
	self     *publish.Value[svc.Node]
	loop     *loop.Loop
	// node is what the claims in the table were made for.
	node svc.Node
}

// NewServices returns one that enters nothing until it is run.
func NewServices(env *loop.Env, table *Table, all *publish.Map[svc.ID, *svc.Service], self *publish.Value[svc.Node]) *Services {
	s := &Services{table: table, services: all.Follow(), self: self}
	s.loop = env.New(loop.Options{Name: "frontends", Inputs: []publish.Source{all, self}, Sync: s.follow})
	return s
}

// Run works until the context ends.
func (s *Services) Run(ctx context.Context) error { return s.loop.Run(ctx) }

func (s *Services) follow(context.Context) error {
	node, known := s.self.Get()
	if !known {
		return loop.ErrWaiting
	}
	change := s.services.Next()
	claims := make([]Claim, 0, len(change.Put)+len(change.Deleted))
	for _, id := range change.Deleted {
		claims = append(claims, Claim{Owner: id})
	}
	for _, service := range change.Put {
		claims = append(claims, ServiceClaim(service, node))
	}
	if !reflect.DeepEqual(node, s.node) {
		onlyAddrs := node.Zone == s.node.Zone && slices.Equal(node.Subnets, s.node.Subnets)
		for id, service := range s.services.All() {
			if change.Put[id] == nil && (!onlyAddrs || readsAddrs(service)) {
				claims = append(claims, ServiceClaim(service, node))
			}
		}
		s.node = node
	}
	s.table.SetServices(claims, change.Extent, s.services.Len())
	return nil
}

// readsAddrs reports whether a service's routes depend on the node's addresses. Those of a DNS port do, since
// a local cache may hold the cluster IP.
func readsAddrs(s *svc.Service) bool {
	const dnsPort = 53
	portReads := func(p svc.Port) bool { return p.NodePort != 0 || p.Port == dnsPort }
	return s.InternalPolicy == svc.Local || s.ExternalPolicy == svc.Local || s.Prefer != svc.Anywhere ||
		len(s.SourceRanges) > 0 || slices.ContainsFunc(s.Ports, portReads)
}

// ServiceClaim returns a service's routes in the families that a node has.
func ServiceClaim(s *svc.Service, node svc.Node) Claim {
	routes := slices.DeleteFunc(s.Routes(node), func(r *svc.Route) bool {
		is4 := r.Frontend.Addr.Addr().Is4()
		return !slices.ContainsFunc(node.Subnets, func(own netip.Prefix) bool { return own.Addr().Is4() == is4 })
	})
	return Claim{Owner: s.ID(), Since: s.Created, Routes: routes, Varies: s.Varies()}
}
