package routing

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"twill/internal/linux/kernel"
	"twill/internal/node/pods"
	"twill/svc"
)

// podPrefix starts the id of a pod among the owners of routes. No service's id has a colon.
const podPrefix = "pod:"

// A hostPortPod is a running pod that has host ports.
type hostPortPod struct {
	title   string
	created time.Time
	routes  []*svc.Route
	// refusal is why it may not have them. Its ADD is about to fail with that.
	refusal error
}

// readPods makes the table hold the host ports of the running pods. Any call may be the first to see a pod
// whose ADD is under way, so each checks the pods that have come since the last.
func (r *Router) readPods() {
	records, err := pods.Running(r.config.Paths)
	r.notices.setNode("pods", err)
	before := r.pods
	r.pods = map[svc.ID]*hostPortPod{}
	var come []svc.ID
	for _, record := range records {
		if len(record.HostPorts) == 0 {
			continue
		}
		id := svc.ID(podPrefix + record.Veth())
		pod := &hostPortPod{title: record.Title(), created: record.Created, routes: hostPortRoutes(id, record, r.node.Load().Addrs)}
		if known := before[id]; known != nil && known.created.Equal(pod.created) {
			pod.refusal = known.refusal
		} else if before != nil {
			come = append(come, id)
		}
		if r.pods[id] = pod; pod.refusal == nil {
			r.table.Set(id, pod.created, pod.routes)
		}
	}
	for id := range before {
		if r.pods[id] == nil {
			r.table.Remove(id)
		}
	}
	for _, id := range come {
		_ = r.admit(id) // The pod's own request gets the refusal.
	}
}

// admit takes a pod's host ports out of the table if another has one of them, before they can take its traffic.
func (r *Router) admit(id svc.ID) error {
	pod := r.pods[id]
	if pod == nil {
		return nil
	}
	if pod.refusal == nil {
		pod.refusal = r.checkHostPorts(pod.routes)
	}
	if pod.refusal != nil {
		r.table.Remove(id)
	}
	return pod.refusal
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
		if refusal = r.admit(svc.ID(podPrefix + veth)); refusal != nil {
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
