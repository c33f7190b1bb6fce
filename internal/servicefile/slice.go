package servicefile

import (
	"fmt"
	"net/netip"

	"twill/svc"
)

type kubeSlice struct {
	kubeObject
	AddressType string `json:"addressType"`
	Ports       []struct {
		svc.EndpointPort
		AppProtocol ignored `json:"appProtocol"`
	} `json:"ports"`
	Endpoints []kubeEndpoint `json:"endpoints"`
}

type kubeEndpoint struct {
	Addresses  []string `json:"addresses"`
	Conditions struct {
		Ready       *bool `json:"ready"`
		Serving     *bool `json:"serving"`
		Terminating bool  `json:"terminating"`
	} `json:"conditions"`
	NodeName string `json:"nodeName"`
	Zone     string `json:"zone"`
	Hints    struct {
		ForNodes []kubeHint `json:"forNodes"`
		ForZones []kubeHint `json:"forZones"`
	} `json:"hints"`

	Hostname  ignored `json:"hostname"`
	TargetRef ignored `json:"targetRef"`
	Topology  ignored `json:"deprecatedTopology"`
}

type kubeHint struct {
	Name string `json:"name"`
}

// A slice is an EndpointSlice that waits for its service.
type slice struct {
	place
	kubeSlice
}

func (s *Set) addSlice(d *decoder, p place) error {
	k, err := decode[kubeSlice](d, p)
	if err != nil {
		return err
	}
	if k.AddressType, err = oneOf(p, "addressType", k.AddressType, "IPv4", "IPv6", "FQDN"); err != nil {
		return err
	}
	if _, headless := k.Metadata.Labels[labelHeadless]; headless || k.AddressType == "FQDN" {
		s.Notes = append(s.Notes, p.fault("slice %q is skipped: it is headless, or holds names", k.Metadata.Name).Error())
		return nil
	}
	s.slices = append(s.slices, slice{p, k})
	return nil
}

func (s *Set) join(sl slice) error {
	owner := svc.Service{Name: sl.Metadata.Labels[labelServiceName], Namespace: sl.namespace()}
	i, found := s.byID[owner.ID()]
	switch {
	case s.skipped[owner.ID()]:
		return nil
	case owner.Name == "":
		return sl.at("metadata.labels").fault("the label %s must name the slice's service", labelServiceName)
	case !found || s.origins[i].rename == nil:
		return sl.at("metadata.labels").fault("the Service %q is not in the input; apply a Service together with all its slices", owner.ID())
	}
	var ports []svc.EndpointPort
	for _, p := range sl.Ports {
		if p.Port != 0 {
			ports = append(ports, p.EndpointPort)
		}
	}
	if len(ports) == 0 {
		s.Notes = append(s.Notes, sl.fault("slice %q is skipped: it has no port", sl.Metadata.Name).Error())
		return nil
	}
	for n, k := range sl.Endpoints {
		at := sl.at(fmt.Sprintf("endpoints[%d].addresses[0]", n))
		if len(k.Addresses) == 0 {
			return at.fault("missing; give an IP address")
		}
		addr, err := netip.ParseAddr(k.Addresses[0])
		if err != nil || addr.Is4() != (sl.AddressType == "IPv4") {
			return at.fault("%q is not an %s address", k.Addresses[0], sl.AddressType)
		}
		e := svc.Endpoint{Addr: addr, Ports: ports, Node: k.NodeName, Zone: k.Zone, ForNodes: names(k.Hints.ForNodes), ForZones: names(k.Hints.ForZones)}
		if !s.origins[i].publishUnready {
			e.State = svc.StateOf(k.Conditions.Ready, k.Conditions.Serving, k.Conditions.Terminating)
		}
		s.Drafts[i].Service.Endpoints, s.origins[i].endpoints = append(s.Drafts[i].Service.Endpoints, e), append(s.origins[i].endpoints, at)
	}
	return nil
}

func names(hints []kubeHint) (all []string) {
	for _, h := range hints {
		all = append(all, h.Name)
	}
	return all
}
