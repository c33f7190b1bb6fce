// Package kube takes services from Kubernetes' Services and EndpointSlices, as kube-proxy does.
package kube

import (
	"cmp"
	"context"
	"log/slog"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"twill/internal/control/kubeapi"
	"twill/internal/reconcile/unwind"
	"twill/svc"
)

// Config is what the operator chooses about Services.
type Config struct {
	Log *slog.Logger
	// Scheduler is that of a Service without the annotation.
	Scheduler svc.Scheduler
	// LimitExternal serves only the external IPs in ExternalRanges, which may be none. Whoever may
	// write a Service can otherwise take any address's traffic.
	LimitExternal  bool
	ExternalRanges []netip.Prefix
	// Reserved holds the pod and service networks, in which no outside address may be.
	Reserved []netip.Prefix
}

// A Catalog is the services of a cluster. It is safe for concurrent use.
type Catalog struct {
	api    *kubeapi.Client
	config Config

	mu sync.Mutex
	// services and slices are nil until they have been listed.
	services map[svc.ID]*service
	slices   map[string]*slice
	// sliceNames holds the sorted names of each service's slices.
	sliceNames map[svc.ID][]string
}

// New returns a catalog that is empty until it is watched.
func New(api *kubeapi.Client, c Config) *Catalog { return &Catalog{api: api, config: c} }

// Watch reports every service and then each change, until the context ends. It reports nothing
// before it has both kinds of object. report hears why the news is stale, and nil once it is not.
func (c *Catalog) Watch(ctx context.Context, apply func(svc.Update), report func(error)) {
	var (
		wg    sync.WaitGroup
		stale [2]error
	)
	defer unwind.Wait(&wg)
	reporter := func(i int) func(error) {
		return func(err error) {
			c.mu.Lock()
			stale[i] = err
			err = cmp.Or(stale[:]...)
			c.mu.Unlock()
			report(err)
		}
	}
	wg.Go(func() {
		kubeapi.Informer[*corev1.Service, *service]{
			Group: c.api.Core, Resource: "services", Labels: "!" + svc.ProxyNameLabel, Example: new(corev1.Service), Trim: c.config.convert, Report: reporter(0),
			Apply: func(change kubeapi.Change[*service]) {
				c.update(change.Full, apply, func() []svc.ID { return c.takeServices(change) })
			},
		}.Run(ctx, c.api)
	})
	kubeapi.Informer[*discoveryv1.EndpointSlice, *slice]{
		Group: c.api.Discovery, Resource: "endpointslices", Labels: "!" + corev1.IsHeadlessService, Example: new(discoveryv1.EndpointSlice), Trim: convertSlice, Report: reporter(1),
		Apply: func(change kubeapi.Change[*slice]) {
			c.update(change.Full, apply, func() []svc.ID { return c.takeSlices(change) })
		},
	}.Run(ctx, c.api)
}

// update takes in a change, and reports the services that it touches.
func (c *Catalog) update(full bool, apply func(svc.Update), take func() []svc.ID) {
	c.mu.Lock()
	defer c.mu.Unlock()
	touched := take()
	if c.services == nil || c.slices == nil {
		return
	}
	if full {
		touched = slices.Collect(maps.Keys(c.services))
	}
	u := svc.Update{Full: full, Put: make([]svc.Service, 0, len(touched))}
	for _, id := range touched {
		if s := c.services[id]; s != nil {
			u.Put = append(u.Put, c.join(s))
		} else {
			u.Deleted = append(u.Deleted, id)
		}
	}
	if full || len(touched) > 0 {
		apply(u)
	}
}

func (c *Catalog) takeServices(change kubeapi.Change[*service]) (touched []svc.ID) {
	if change.Full {
		c.services = make(map[svc.ID]*service, len(change.Put))
	}
	for _, name := range change.Deleted {
		delete(c.services, svc.ID(name))
		touched = append(touched, svc.ID(name))
	}
	for name, s := range change.Put {
		id := svc.ID(name)
		if reflect.DeepEqual(c.services[id], s) {
			continue
		}
		if c.services[id], touched = s, append(touched, id); s == nil {
			delete(c.services, id)
			continue
		}
		for _, fault := range s.faults {
			c.fault(s, fault)
		}
	}
	return touched
}

func (c *Catalog) takeSlices(change kubeapi.Change[*slice]) (touched []svc.ID) {
	if change.Full {
		c.slices, c.sliceNames = make(map[string]*slice, len(change.Put)), make(map[svc.ID][]string, len(change.Put))
	}
	// A slice may move from one service to another.
	for _, name := range slices.AppendSeq(change.Deleted, maps.Keys(change.Put)) {
		if old := c.slices[name]; old != nil {
			delete(c.slices, name)
			touched = append(touched, old.service)
			if c.sliceNames[old.service] = slices.DeleteFunc(c.sliceNames[old.service], func(n string) bool { return n == name }); len(c.sliceNames[old.service]) == 0 {
				delete(c.sliceNames, old.service)
			}
		}
	}
	for name, s := range change.Put {
		c.slices[name], touched = s, append(touched, s.service)
		at, _ := slices.BinarySearch(c.sliceNames[s.service], name)
		c.sliceNames[s.service] = slices.Insert(c.sliceNames[s.service], at, name)
	}
	return slices.Compact(touched)
}

// join gives a service its endpoints. One with a single slice shares that slice's list.
func (c *Catalog) join(s *service) svc.Service {
	whole := s.Service
	for i, name := range c.sliceNames[s.ID()] {
		part := c.slices[name]
		if part.fault != "" {
			c.fault(s, part.fault)
			part.fault = ""
		}
		if i == 0 {
			whole.Endpoints = slices.Clip(part.endpoints)
		} else {
			whole.Endpoints = append(whole.Endpoints, part.endpoints...)
		}
	}
	return whole
}

func (c *Catalog) fault(s *service, text string) {
	c.config.Log.Warn("a service has a fault", "service", s.ID(), "problem", text)
	c.warn(s, text)
}

func (c *Catalog) warn(s *service, text string) {
	c.api.Warn(corev1.ObjectReference{Kind: "Service", APIVersion: "v1", Namespace: s.Namespace, Name: s.Name, UID: s.uid}, "NotFullyServed", text)
}

// Warn puts an Event on a Service.
func (c *Catalog) Warn(id svc.ID, text string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if s := c.services[id]; s != nil {
		c.warn(s, text)
	}
}
