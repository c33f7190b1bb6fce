package firewall

import (
	"encoding/binary"
	"maps"
	"net/netip"
	"regexp"
	"slices"
	"strconv"

	"github.com/google/nftables"

	"twill/internal/ipmath"
	"twill/internal/node/layout"
	"twill/svc"
)

// setName splits the name of a set, as in "anyone4-hash-3", into its stem, its kind and its number.
var setName = regexp.MustCompile(`^([a-z-]+)[46](?:-([a-z]+))?(?:-to)?(?:-(\d+))?$`)

// A remnant is what the kernel's sets say about one frontend.
type remnant struct {
	route                               svc.Route
	listed, refused, restricted, broken bool
	// pool is the number of an affinity pool that the frontend is in.
	pool           string
	inside, anyone slotList
}

// A slotList is a frontend's DNAT for one kind of client.
type slotList struct {
	// count is how many slots its rule picks among.
	count     int
	endpoints map[int]netip.AddrPort
}

// Recover returns the routes of the service frontends that the kernel's tables hold whole. See svc.Recoverer.
//
// An engine that keeps its targets elsewhere adds them in complete, which may otherwise be nil.
func (f *Firewall) Recover(complete func(*svc.Route)) ([]*svc.Route, error) {
	if f.engine == "" {
		return nil, nil
	}
	return f.recover(layout.EngineTable(f.engine), complete)
}

// RecoverHostPorts is Recover for the pods' host ports.
func (f *Firewall) RecoverHostPorts() ([]*svc.Route, error) {
	routes, err := f.recover(layout.HostPortsTable, func(r *svc.Route) {
		r.Kind, r.ServicePort, r.LocalOnly = svc.HostPort, 0, false
	})
	return slices.DeleteFunc(routes, func(r *svc.Route) bool { return len(r.Targets) == 0 }), err
}

// recover reads the shared table, and one that translates.
func (f *Firewall) recover(translating string, complete func(*svc.Route)) ([]*svc.Route, error) {
	remnants := map[svc.Frontend]*remnant{}
	timeouts := map[string]uint32{}
	for _, table := range []string{layout.SharedTable, translating} {
		sets, err := f.writer.ReadSets(table)
		if err != nil {
			return nil, err
		}
		for name, elements := range sets {
			readSet(name, elements, remnants, timeouts)
		}
	}
	var routes []*svc.Route
	for _, frontend := range slices.SortedFunc(maps.Keys(remnants), svc.Frontend.Compare) {
		found := remnants[frontend]
		if !found.finish(timeouts) || !f.HasFamily(frontend.Addr.Addr()) {
			continue
		}
		r := &found.route
		f.Guess(r)
		if complete != nil {
			complete(r)
		}
		// A frontend has targets exactly if it is not turned away. Any other has them in another table.
		if turnedAway := found.refused || r.Drop; turnedAway != (len(r.Targets) > 0) {
			routes = append(routes, r)
		}
	}
	return routes, nil
}

// HasFamily reports whether an address is of a family that the node has.
func (f *Firewall) HasFamily(addr netip.Addr) bool {
	return slices.ContainsFunc(f.families, func(family family) bool { return family.Holds(addr) })
}

// Guess fills in what the kernel does not keep of a recovered route.
func (f *Firewall) Guess(r *svc.Route) {
	const firstNodePort, lastNodePort = 30000, 32767
	addr, port := r.Frontend.Addr.Addr(), r.Frontend.Addr.Port()
	r.ServicePort = port
	r.LocalOnly = r.KeepSource || r.Drop
	switch {
	case len(r.SourceRanges) > 0:
		r.Kind = svc.LoadBalancer
	case ipmath.Within(f.config.ServiceNetworks, addr) && !r.KeepSource:
		r.Kind = svc.ClusterIP
	case addr.IsLoopback() || port >= firstNodePort && port <= lastNodePort:
		r.Kind = svc.NodePort
	default:
		r.Kind = svc.ExternalIP
	}
}

// readSet notes what one set says about frontends, or about the timeouts of affinity pools.
func readSet(name string, elements []nftables.SetElement, remnants map[svc.Frontend]*remnant, timeouts map[string]uint32) {
	parts := setName.FindStringSubmatch(name)
	if parts == nil {
		return
	}
	stem, kind := parts[1], parts[2]
	number, _ := strconv.Atoi(parts[3]) // Most sets have none.
	keyLength := frontendKey4
	if name[len(stem)] == '6' {
		keyLength = frontendKey6
	}
	for _, e := range elements {
		if stem == "timeout" {
			timeouts[string(e.Key)] = uint32(number)
			continue
		}
		if stem == "hairpin" || len(e.Key) < keyLength {
			continue
		}
		frontend, ok := parseFrontend(e.Key[:keyLength])
		if !ok {
			continue
		}
		if remnants[frontend] == nil {
			remnants[frontend] = &remnant{route: svc.Route{Frontend: frontend}}
		}
		remnants[frontend].note(stem, kind, number, e.Key[keyLength:], e.Val)
	}
}

// note takes in one element. rest is the part of its key that follows the frontend.
func (m *remnant) note(stem, kind string, number int, rest, value []byte) {
	switch stem {
	case "frontends":
		m.listed = true
	case "refused":
		m.refused = true
	case "dropped":
		m.route.Drop = true
	case "keep-source":
		m.route.KeepSource = true
	case "restricted":
		m.restricted = true
	case "allowed":
		addr, _ := netip.AddrFromSlice(rest)
		allowed := netip.PrefixFrom(addr, number)
		m.broken = m.broken || !allowed.IsValid()
		m.route.SourceRanges = append(m.route.SourceRanges, allowed)
	case inside:
		m.noteDNAT(&m.inside, kind, number, rest, value)
	case anyone:
		m.noteDNAT(&m.anyone, kind, number, rest, value)
	}
}

func (m *remnant) noteDNAT(list *slotList, kind string, number int, slot, value []byte) {
	switch kind {
	case "hash":
		m.route.Scheduler = svc.SourceHash
		list.count = number
	case "random":
		list.count = number
	case "pools":
		m.pool = string(value)
	case "slots":
		endpoint, ok := parseEndpoint(value)
		if !ok || len(slot) != 4 {
			m.broken = true
			return
		}
		if list.endpoints == nil {
			list.endpoints = map[int]netip.AddrPort{}
		}
		list.endpoints[int(binary.NativeEndian.Uint32(slot))] = endpoint
	}
}

// finish completes the route, and reports whether its elements agree with each other.
func (m *remnant) finish(timeouts map[string]uint32) bool {
	r := &m.route
	r.AffinitySeconds = timeouts[m.pool]
	switch {
	case m.broken, !m.listed, !m.inside.whole(), !m.anyone.whole():
		return false
	case m.restricted != (len(r.SourceRanges) > 0), m.pool != "" && r.AffinitySeconds == 0:
		return false
	}
	slices.SortFunc(r.SourceRanges, netip.Prefix.Compare)
	r.Targets = m.anyone.targets()
	r.Inside = m.inside.targets()
	for _, t := range slices.Concat(r.Targets, r.Inside) {
		r.Serving = append(r.Serving, t.Addr)
	}
	slices.SortFunc(r.Serving, netip.AddrPort.Compare)
	r.Serving = slices.Compact(r.Serving)
	return true
}

func (l slotList) whole() bool {
	for slot := range l.endpoints {
		if slot >= l.count {
			return false
		}
	}
	return len(l.endpoints) == l.count
}

func (l slotList) targets() (targets []svc.Target) {
	slots := map[netip.AddrPort]int{}
	for _, endpoint := range l.endpoints {
		slots[endpoint]++
	}
	var counts []int
	for _, endpoint := range slices.SortedFunc(maps.Keys(slots), netip.AddrPort.Compare) {
		targets = append(targets, svc.Target{Addr: endpoint})
		counts = append(counts, slots[endpoint])
	}
	weighFor(targets, counts)
	return targets
}
