package endpoints

import (
	"cmp"
	"maps"
	"net/netip"
	"reflect"
	"slices"

	"twill/internal/node/pods"
	"twill/svc"
)

// resolve returns a service with all its endpoints, and whether they differ from the last time. It
// starts and stops the probes that they need.
func (k *Keeper) resolve(id svc.ID) (resolved svc.Service, differs bool) {
	s, wanted := k.services[id], map[subject]question{}
	// judge gives an endpoint the state that its probe finds. Until that has an answer, it stays as it is.
	judge := func(e svc.Endpoint) svc.Endpoint {
		who, q := subject{e.Addr, e.Pod}, questionFor(&s.Service, &e)
		wanted[who] = q
		switch failure, answered := k.probes.verdict(id, who); {
		case !answered:
		case failure != "":
			e.State, e.Failure = svc.Unready, failure
		default:
			e.State, e.Failure = svc.Ready, ""
		}
		return e
	}
	var all []svc.Endpoint
	for _, e := range s.Endpoints {
		if s.Check != nil && e.State == svc.Ready && s.CheckPort(&e) != 0 {
			e = judge(e)
		}
		all = append(all, e)
	}
	if s.own = k.pick(&s.Service); s.Check != nil {
		for i, e := range s.own {
			s.own[i] = judge(k.presume(id, e))
		}
	}
	all = append(all, s.own...)
	for _, node := range slices.Sorted(maps.Keys(k.published[id])) {
		if node == k.config.ID || len(s.Selector) == 0 {
			continue
		}
		for _, e := range k.published[id][node] {
			if k.live != nil && !k.live[node] {
				e = judge(e)
			}
			all = append(all, e)
		}
	}
	k.probes.set(id, wanted)
	resolved = s.Service
	resolved.Endpoints = all[:min(len(all), svc.MaxEndpoints)]
	differs, s.current = !reflect.DeepEqual(s.current, resolved.Endpoints), resolved.Endpoints
	return resolved, differs
}

// pick returns the node's pods that a service selects.
func (k *Keeper) pick(s *svc.Service) (own []svc.Endpoint) {
	if len(s.Selector) == 0 {
		return nil
	}
	if k.pods == nil {
		running, _ := pods.Running(k.config.Paths) // The router reports the records that cannot be read.
		k.pods = append([]pods.Record{}, running...)
	}
	for _, pod := range k.pods {
		if !s.Selector.Matches(pod.Title(), pod.Labels) {
			continue
		}
		for _, addr := range pod.Addrs {
			own = append(own, svc.Endpoint{Addr: addr, Pod: pod.Title(), Node: k.config.Node, Zone: k.config.Zone})
		}
	}
	return own
}

// presume gives one of the node's pods its state before the first check: out if it is new, and
// otherwise as published, so that neither a restart nor adding a check takes out a pod that serves.
func (k *Keeper) presume(id svc.ID, e svc.Endpoint) svc.Endpoint {
	e.State, e.Failure = svc.Unready, "not checked yet"
	for _, old := range k.published[id][k.config.ID] {
		if old.Addr == e.Addr && old.Pod == e.Pod {
			e.State, e.Failure = old.State, old.Failure
		}
	}
	return e
}

// questionFor returns the service's check or, without one, the question whether the pod is there at all.
func questionFor(s *svc.Service, e *svc.Endpoint) question {
	q := question{at: netip.AddrPortFrom(e.Addr, cmp.Or(s.CheckPort(e), s.Ports[0].TargetPort, s.Ports[0].Port)), presence: s.Check == nil}
	if s.Check != nil {
		q.check = *s.Check
	}
	return q
}
