// Package hostports gives the node's pods their host ports, and refuses a new pod one that is taken.
package hostports

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"twill/daemon/internal/frontends"
	"twill/internal/linux/kernel"
	"twill/internal/node/pods"
	"twill/internal/reconcile/loop"
	"twill/internal/reconcile/publish"
	"twill/svc"
)

// Inputs is what the keeper reads.
type Inputs struct {
	Pods      *publish.Map[string, pods.Record]
	Self      *publish.Value[svc.Node]
	Frontends *frontends.Table
	// Refresh returns once Pods shows a pod as it now is, and Flush once the kernel has what the table does.
	Refresh func(ctx context.Context, veth string) error
	Flush   func(context.Context) error
}

// A Keeper keeps the pods' claims in the table of frontends.
type Keeper struct {
	in   Inputs
	loop *loop.Loop
	// refusals says why each refused pod may not have its ports. Its ADD is about to fail with that.
	refusals publish.MapVar[string, string]

	// All below belongs to the loop.
	changes *publish.Cursor[string, pods.Record]
	// admitted holds the pods that have their ports.
	admitted map[string]pods.Record
	addrs    []netip.Addr
	started  bool
}

// New returns one that enters nothing until it is run.
func New(env *loop.Env, in Inputs) *Keeper {
	k := &Keeper{in: in, changes: in.Pods.Follow(), admitted: map[string]pods.Record{}}
	k.loop = env.New(loop.Options{Name: "hostports", Inputs: []publish.Source{in.Pods, in.Self}, Sync: k.follow})
	return k
}

// Run works until the context ends.
func (k *Keeper) Run(ctx context.Context) error { return k.loop.Run(ctx) }

// Await returns once the kernel has the host ports of the pod with a veth as they now are, or says why it cannot.
func (k *Keeper) Await(ctx context.Context, veth string) error {
	if err := k.in.Refresh(ctx, veth); err != nil {
		return err
	}
	if record, runs := k.in.Pods.Get(veth); runs && record.ContainerID == "" {
		return fmt.Errorf("the daemon cannot read the record of %s; see `twill status`", veth)
	}
	if err := k.loop.Flush(ctx); err != nil {
		return err
	}
	if refusal, refused := k.refusals.Get(veth); refused {
		return errors.New(refusal)
	}
	return k.in.Flush(ctx)
}

func (k *Keeper) follow(context.Context) error {
	self, known := k.in.Self.Get()
	if !known || k.in.Pods.Extent() == publish.Unknown {
		return loop.ErrWaiting
	}
	// The pods that were there before the daemon have their ports already.
	atStart := !k.started
	change := k.changes.Next()
	refusals := publish.Change[string, string]{Put: map[string]string{}, Deleted: change.Deleted}
	for _, veth := range change.Deleted {
		k.withdraw(veth)
	}
	if !slices.Equal(self.Addrs, k.addrs) {
		k.addrs = self.Addrs
		for _, record := range k.admitted {
			k.in.Frontends.SetPod(Claim(record, k.addrs), record.Title())
		}
	}
	for _, veth := range oldestFirst(change.Put) {
		record := change.Put[veth]
		refusals.Deleted = append(refusals.Deleted, veth)
		before, admitted := k.admitted[veth]
		hasPorts := atStart || admitted && before.Created.Equal(record.Created)
		if err := k.enter(veth, record, !hasPorts); err != nil {
			refusals.Put[veth] = err.Error()
		}
	}
	k.started = true
	k.refusals.Apply(refusals)
	k.in.Frontends.SetPodExtent(change.Extent)
	return nil
}

func oldestFirst(records map[string]pods.Record) []string {
	return slices.SortedFunc(maps.Keys(records), func(a, b string) int {
		return cmp.Or(records[a].Created.Compare(records[b].Created), cmp.Compare(a, b))
	})
}

func (k *Keeper) withdraw(veth string) {
	if _, admitted := k.admitted[veth]; admitted {
		delete(k.admitted, veth)
		k.in.Frontends.SetPod(frontends.Claim{Owner: frontends.PodID(veth)}, "")
	}
}

// enter gives a pod its ports. A new one is checked first, before it can take another's traffic.
func (k *Keeper) enter(veth string, record pods.Record, isNew bool) error {
	if len(record.HostPorts) == 0 {
		k.withdraw(veth)
		return nil
	}
	claim := Claim(record, k.addrs)
	if !isNew {
		k.in.Frontends.SetPod(claim, record.Title())
	} else if err := k.admit(claim, record.Title()); err != nil {
		k.withdraw(veth)
		return err
	}
	k.admitted[veth] = record
	return nil
}

func (k *Keeper) admit(claim frontends.Claim, title string) error {
	// The listeners at reserved frontends are twill's own, of which the table knows more.
	open := slices.DeleteFunc(slices.Clone(claim.Routes), func(r *svc.Route) bool { return k.in.Frontends.IsReserved(r.Frontend) })
	if err := checkListeners(open); err != nil {
		return err
	}
	return k.in.Frontends.AdmitPod(claim, title)
}

// Claim returns the routes of a pod's host ports, on a node with some addresses.
func Claim(record pods.Record, own []netip.Addr) frontends.Claim {
	claim := frontends.Claim{Owner: frontends.PodID(record.Veth()), Since: record.Created}
	for _, port := range record.HostPorts {
		for _, addr := range hostAddrs(port, own) {
			for _, podAddr := range record.Addrs {
				if podAddr.Is4() != addr.Is4() {
					continue
				}
				target := netip.AddrPortFrom(podAddr, port.PodPort)
				claim.Routes = append(claim.Routes, &svc.Route{
					Frontend:   svc.Frontend{Addr: netip.AddrPortFrom(addr, port.Port), Protocol: port.Protocol},
					Kind:       svc.HostPort,
					Owner:      claim.Owner,
					KeepSource: true,
					Targets:    []svc.Target{{Addr: target, Weight: 1}},
					Serving:    []netip.AddrPort{target},
				})
			}
		}
	}
	return claim
}

func hostAddrs(port pods.HostPort, own []netip.Addr) []netip.Addr {
	addrs := append(slices.Clone(own), frontends.Loopback)
	switch {
	case !port.HostIP.IsValid():
		return addrs
	case port.HostIP.IsUnspecified():
		return slices.DeleteFunc(addrs, func(a netip.Addr) bool { return a.Is4() != port.HostIP.Is4() })
	default:
		return []netip.Addr{port.HostIP}
	}
}

// portHolders hold each host port open themselves, to keep other processes off it. From a pod, twill cannot tell
// whether it is they, and sees no name.
var portHolders = []string{"crio", "podman", "conmon", ""}

func checkListeners(routes []*svc.Route) error {
	byPort := map[uint16][]kernel.Listener{}
	for _, l := range kernel.Listeners() {
		byPort[l.Addr.Port()] = append(byPort[l.Addr.Port()], l)
	}
	var (
		inTheWay []kernel.Listener
		at       []svc.Frontend
	)
	for _, route := range routes {
		if route.Frontend.Addr.Addr() == netip.IPv6Loopback() {
			return fmt.Errorf("host port %s: the kernel cannot forward from ::1; use 127.0.0.1", route.Frontend)
		}
		for _, l := range byPort[route.Frontend.Addr.Port()] {
			if l.Answers(route.Frontend) {
				inTheWay, at = append(inTheWay, l), append(at, route.Frontend)
			}
		}
	}
	if len(inTheWay) == 0 {
		return nil
	}
	processes := kernel.Processes(inTheWay)
	for i, l := range inTheWay {
		if !slices.Contains(portHolders, processes[l].Name) {
			return fmt.Errorf("host port %s is taken by %s; choose another", at[i], processes[l])
		}
	}
	return nil
}
