// Package frontends settles which route is in force at each address and port of the node: a service's, a pod's host
// port, or one that was found in the kernel.
package frontends

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"twill/internal/reconcile/publish"
	"twill/svc"
)

// These start the ids of the owners that are not services. No service's id has a colon.
const (
	podPrefix    = "pod:"
	kernelPrefix = "kernel:"
)

// PodID returns the id under which the pod with a veth owns routes.
func PodID(veth string) svc.ID { return svc.ID(podPrefix + veth) }

// A Claim is the routes that one owner asks for. Without routes, it asks for none any more.
type Claim struct {
	Owner svc.ID
	// Since decides between two owners of one frontend: the older has it.
	Since  time.Time
	Routes []*svc.Route
	// Varies says that the node works out the service's endpoints itself.
	Varies bool
}

// A Summary says how much a Table knows.
type Summary struct {
	// Services and Pods are the extents of what the claims were made from.
	Services, Pods          publish.Extent
	ServiceCount, Frontends int
}

// A Table is the node's routes. Services and host ports are entered independently, and the loop that programs the
// kernel takes the changes. It is safe for concurrent use, and its lock is never held while the kernel is written.
//
// While the services or the pods are not completely known, it also holds the routes that were adopted from the
// kernel, so that only a whole listing ever removes one.
type Table struct {
	changed publish.Signal

	mu      sync.RWMutex
	routes  *svc.Table
	summary Summary
	// titles names the pods, and exposed holds the claims that have a frontend other than a cluster IP.
	titles  map[svc.ID]string
	exposed map[svc.ID]Claim
	// reserved is nil while it is awaited, and barred names the claims that it cuts short.
	reserved map[svc.Frontend]Reservation
	barred   map[svc.ID]string
	// adopted holds the kernel's routes, and varying the saved services that are newer than those.
	adopted map[svc.Frontend]*svc.Route
	varying map[svc.ID]bool
}

// NewTable returns one without routes.
func NewTable() *Table {
	return &Table{
		routes:   svc.NewTable(),
		titles:   map[svc.ID]string{},
		exposed:  map[svc.ID]Claim{},
		reserved: map[svc.Frontend]Reservation{},
		barred:   map[svc.ID]string{},
		adopted:  map[svc.Frontend]*svc.Route{},
		varying:  map[svc.ID]bool{},
	}
}

// Notify implements publish.Source.
func (t *Table) Notify(wake func()) { t.changed.Notify(wake) }

func (t *Table) edit(change func()) {
	t.mu.Lock()
	change()
	t.mu.Unlock()
	t.changed.Raise()
}

// SetServices enters the claims of some services, in one step. count is how many services there are.
func (t *Table) SetServices(claims []Claim, extent publish.Extent, count int) {
	t.edit(func() {
		for _, c := range claims {
			if extent == publish.Partial {
				t.varying[c.Owner] = c.Varies
			}
			t.setLocked(c)
		}
		t.summary.Services, t.summary.ServiceCount = extent, count
		t.releaseKnownLocked()
	})
}

// SetPod enters a pod's host ports.
func (t *Table) SetPod(c Claim, title string) { t.edit(func() { t.setPodLocked(c, title) }) }

// AdmitPod enters a new pod's host ports, or none of them if one cannot be had.
func (t *Table) AdmitPod(c Claim, title string) (refusal error) {
	t.edit(func() {
		t.setPodLocked(c, title)
		if refusal = t.refusalLocked(c); refusal != nil {
			t.setPodLocked(Claim{Owner: c.Owner}, "")
		}
	})
	return refusal
}

func (t *Table) refusalLocked(c Claim) error {
	if why, barred := t.barred[c.Owner]; barred {
		return errors.New("host port " + why)
	}
	for _, r := range t.routes.Claims(c.Owner) {
		// An ingress controller's Service has the addresses of the nodes on which its pods have the same ports.
		holder := t.routes.Lookup(r.Frontend)
		if holder.Owner != c.Owner && holder.Kind != svc.ExternalIP && holder.Kind != svc.LoadBalancer {
			return fmt.Errorf("host port %s is taken by %s; choose another", r.Frontend, t.titleLocked(holder.Owner))
		}
	}
	return nil
}

func (t *Table) setPodLocked(c Claim, title string) {
	t.setLocked(c)
	t.titles[c.Owner] = title
	if len(c.Routes) == 0 {
		delete(t.titles, c.Owner)
	}
}

// SetPodExtent says how much is known of the pods, once all their host ports have been entered.
func (t *Table) SetPodExtent(extent publish.Extent) {
	if t.Summary().Pods != extent {
		t.edit(func() {
			t.summary.Pods = extent
			t.releaseKnownLocked()
		})
	}
}

func (t *Table) setLocked(c Claim) {
	delete(t.exposed, c.Owner)
	if slices.ContainsFunc(c.Routes, func(r *svc.Route) bool { return r.Kind != svc.ClusterIP }) {
		t.exposed[c.Owner] = c
	}
	t.routes.Set(c.Owner, c.Since, t.permitLocked(c))
	if len(t.adopted) == 0 {
		return
	}
	for _, r := range c.Routes {
		if kept := t.adopted[r.Frontend]; kept != nil && t.supersedesLocked(r, kept) {
			t.releaseLocked(kept)
		}
	}
}

// Adopt takes in the routes that the kernel holds. They outrank a saved service that says otherwise, since the
// kernel gets each change before the disk does.
func (t *Table) Adopt(routes []*svc.Route) {
	t.edit(func() {
		for _, r := range routes {
			claimed := t.routes.Lookup(r.Frontend)
			superseded := claimed != nil && (claimed.Kind == svc.HostPort || t.supersedesLocked(claimed, r))
			if superseded || t.knownLocked(r) || t.isBarredLocked(r) {
				continue
			}
			r.Owner = svc.ID(kernelPrefix + r.Frontend.String())
			t.adopted[r.Frontend] = r
			// No service is older, not even one without a time.
			t.routes.Set(r.Owner, time.Time{}.Add(-time.Second), []*svc.Route{r})
		}
	})
}

// supersedesLocked reports whether a claimed route is at least as new as an adopted one.
func (t *Table) supersedesLocked(claimed, adopted *svc.Route) bool {
	sameAddr := func(a, b svc.Target) bool { return a.Addr == b.Addr }
	return t.varying[claimed.Owner] || slices.EqualFunc(claimed.Targets, adopted.Targets, sameAddr)
}

// knownLocked reports whether all routes of a route's kind are known.
func (t *Table) knownLocked(r *svc.Route) bool {
	if r.Kind == svc.HostPort {
		return t.summary.Pods == publish.Complete
	}
	return t.summary.Services == publish.Complete
}

func (t *Table) releaseKnownLocked() {
	if t.summary.Services == publish.Complete {
		clear(t.varying)
	}
	for _, r := range t.adopted {
		if t.knownLocked(r) {
			t.releaseLocked(r)
		}
	}
}

func (t *Table) releaseLocked(r *svc.Route) {
	delete(t.adopted, r.Frontend)
	t.routes.Remove(r.Owner)
}

// Summary returns how much the table knows.
func (t *Table) Summary() Summary {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.summaryLocked()
}

func (t *Table) summaryLocked() Summary {
	s := t.summary
	s.Frontends = t.routes.Len()
	if t.reserved == nil {
		s.Pods = publish.Unknown
	}
	return s
}

// TakeChanges returns the routes that have left and entered force since it or TakeAll was last called.
func (t *Table) TakeChanges() (gone, come []*svc.Route, _ Summary) {
	t.mu.Lock()
	defer t.mu.Unlock()
	gone, come = t.routes.Changes()
	return gone, come, t.summaryLocked()
}

// TakeAll returns every route in force.
func (t *Table) TakeAll() ([]*svc.Route, Summary) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.routes.Changes()
	return t.routes.Routes(), t.summaryLocked()
}

// Lookup returns the route in force at a frontend, or nil.
func (t *Table) Lookup(f svc.Frontend) *svc.Route {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.routes.Lookup(f)
}

// Claims returns the routes that one owner asks for, whether or not they are in force.
func (t *Table) Claims(owner svc.ID) []*svc.Route {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.routes.Claims(owner)
}

// Clashes returns every route that is not in force. It leaves out the saved ones that the kernel's have outranked,
// and a host port whose traffic reaches its pod through a service.
func (t *Table) Clashes() []svc.Clash {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return slices.DeleteFunc(t.routes.Clashes(), func(c svc.Clash) bool {
		throughService := c.Loser.Kind == svc.HostPort && IsService(c.Holder.Owner) && c.Holder.Serves(c.Loser.Targets[0].Addr)
		return throughService || t.adopted[c.Holder.Frontend] != nil
	})
}

// HasExposed reports whether any service has a frontend other than a cluster IP.
func (t *Table) HasExposed() bool {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return len(t.exposed) > len(t.titles)
}

// OtherOwners returns those that are not services.
func (t *Table) OtherOwners() (owners []svc.ID) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	for id := range t.titles {
		owners = append(owners, id)
	}
	for _, r := range t.adopted {
		owners = append(owners, r.Owner)
	}
	return owners
}

// IsService reports whether the owner of a route is a service.
func IsService(owner svc.ID) bool { return !strings.Contains(string(owner), ":") }

// Title names the owner of a route for people.
func (t *Table) Title(owner svc.ID) string {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.titleLocked(owner)
}

func (t *Table) titleLocked(owner svc.ID) string {
	if frontend, adopted := strings.CutPrefix(string(owner), kernelPrefix); adopted {
		return "the rules for " + frontend + " that an earlier daemon left"
	}
	if veth, isPod := strings.CutPrefix(string(owner), podPrefix); isPod {
		// A pod may have gone since its route was looked up.
		return fmt.Sprintf("pod %q", cmp.Or(t.titles[owner], veth))
	}
	return fmt.Sprintf("service %q", owner)
}
