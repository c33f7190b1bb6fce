package routing

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"twill/internal/kernel"
	"twill/internal/pods"
	"twill/svc"
)

// podPrefix starts the id of a pod among the owners of routes. No service's id has a colon.
const podPrefix = "pod:"

// A hostPortPod is a running pod that has host ports.
type hostPortPod struct {
	title  string
	routes []*svc.Route
}

// readPods makes the table hold the host ports of the running pods.
func (r *Router) readPods() {
	records, err := pods.Running(r.config.Paths)
	r.notices.setNode("pods", err)
	running := map[svc.ID]hostPortPod{}
	for _, record := range records {
		if len(record.HostPorts) > 0 {
			id := svc.ID(podPrefix + record.Veth())
			running[id] = hostPortPod{record.Title(), hostPortRoutes(id, record, r.node.Load().Addrs)}
			r.table.Set(id, record.Created, running[id].routes)
		}
	}
	for id := range r.pods {
		if _, ok := running[id]; !ok {
			r.table.Remove(id)
		}
	}
	r.pods = running
}

func hostPortRoutes(id svc.ID, record pods.Record, own []netip.Addr) []*svc.Route {
	var routes []*svc.Route
	for _, port := range record.HostPorts {
		addrs := append(slices.Clone(own), loopback)
		if port.HostIP.IsValid() {
			addrs = slices.DeleteFunc(addrs, func(a netip.Addr) bool { return a.Is4() != port.HostIP.Is4() })
			if !port.HostIP.IsUnspecified() {
				addrs = []netip.Addr{port.HostIP}
			}
		}
		for _, addr := range addrs {
			for _, podAddr := range record.Addrs {
				if target := netip.AddrPortFrom(podAddr, port.PodPort); podAddr.Is4() == addr.Is4() {
					routes = append(routes, &svc.Route{
						Frontend: svc.Frontend{Addr: netip.AddrPortFrom(addr, port.Port), Protocol: port.Protocol},
						Kind:     svc.HostPort, Owner: id, KeepSource: true,
						Targets: []svc.Target{{Addr: target, Weight: 1}}, Serving: []netip.AddrPort{target},
					})
				}
			}
		}
	}
	return routes
}

// AwaitHostPorts reads the pods again, and returns once those of the pod with a veth work.
func (r *Router) AwaitHostPorts(ctx context.Context, veth string) error {
	var refusal error
	err := r.call(ctx, func() {
		if !r.loaded && r.replacesKubeProxy() {
			refusal = errors.New("twill has yet to load the services that it takes over; try again")
			return
		} else if !r.loaded {
			r.recallSaved()
			r.loaded = true
		}
		r.readPods()
		id := svc.ID(podPrefix + veth)
		if refusal = r.checkHostPorts(r.pods[id].routes); refusal != nil {
			// Not even for a moment may they take another's traffic.
			r.table.Remove(id)
			return
		}
		r.pass()
		if refusal = r.failure; r.waits() {
			refusal = errors.New("the rules need a repair, and repairs are paused; end that with `twill pause --for 0`")
		}
	})
	return errors.Join(err, refusal)
}

func (r *Router) checkHostPorts(routes []*svc.Route) error {
	if len(routes) == 0 {
		return nil
	}
	listeners := kernel.Listeners()
	for _, route := range routes {
		if route.Frontend.Addr.Addr() == netip.IPv6Loopback() {
			return fmt.Errorf("host port %s: the kernel cannot forward from ::1; use 127.0.0.1", route.Frontend)
		}
		for _, l := range listeners {
			// CRI-O and podman hold each host port open themselves, to keep other processes off it. From
			// a pod, twill cannot tell whether it is they.
			if l.Answers(route.Frontend) {
				if process := l.Process(); !slices.Contains([]string{"crio", "podman", "conmon", ""}, process.Name) {
					return fmt.Errorf("host port %s is taken by %s; choose another", route.Frontend, process)
				}
			}
		}
		// This comes second, since the holder may be a pod that the same process is about to have refused.
		if holder := r.table.Lookup(route.Frontend); holder.Owner != route.Owner {
			return fmt.Errorf("host port %s is taken by %s; choose another", route.Frontend, r.describe(holder.Owner))
		}
	}
	return nil
}

// describe names the owner of a route for people.
func (r *Router) describe(owner svc.ID) string {
	if strings.HasPrefix(string(owner), podPrefix) {
		return fmt.Sprintf("pod %q", r.pods[owner].title)
	}
	return fmt.Sprintf("service %q", owner)
}
