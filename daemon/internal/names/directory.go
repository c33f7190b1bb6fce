// Package names answers the DNS queries of a node and its pods: for services by itself, and for
// all else by asking the node's resolvers.
package names

import (
	"net/netip"
	"strings"
	"sync"

	"github.com/miekg/dns"

	"twill/svc"
)

// ttl is short, in seconds, so that a service that is made anew is soon found.
const ttl = 5

// A Directory is the services' addresses by name. It is safe for concurrent use.
type Directory struct {
	// zone has a final dot.
	zone string

	mu    sync.RWMutex
	addrs map[svc.ID][]netip.Addr
}

// NewDirectory returns the empty directory of a cluster domain.
func NewDirectory(domain string) *Directory {
	return &Directory{zone: domain + ".", addrs: map[svc.ID][]netip.Addr{}}
}

// Set gives a service its addresses. One that has gone has none.
func (d *Directory) Set(id svc.ID, addrs []netip.Addr) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.addrs[id] = addrs; len(addrs) == 0 {
		delete(d.addrs, id)
	}
}

// lookup reads NAME, NAME.DOMAIN and NAME.NAMESPACE.DOMAIN. A bare NAME.NAMESPACE is left to the
// client's search list, or a service could hide any domain.
func (d *Directory) lookup(name string) (addrs []netip.Addr, inZone bool) {
	name = strings.ToLower(name)
	own, inZone := strings.CutSuffix(name, "."+d.zone)
	service, namespace, _ := strings.Cut(own, ".")
	id := svc.ID(service)
	if namespace != "" {
		id = svc.ID(namespace + "/" + service)
	}
	d.mu.RLock()
	defer d.mu.RUnlock()
	if (inZone || namespace == "") && !strings.Contains(own, "/") {
		addrs = d.addrs[id]
	}
	return addrs, inZone || name == d.zone
}

// answer returns nil for a question that is not about the cluster.
func (d *Directory) answer(query *dns.Msg) *dns.Msg {
	q := query.Question[0]
	addrs, inZone := d.lookup(q.Name)
	if len(addrs) == 0 && !inZone {
		return nil
	}
	reply := new(dns.Msg).SetReply(query)
	reply.Authoritative, reply.RecursionAvailable = true, true
	header := dns.RR_Header{Name: q.Name, Rrtype: q.Qtype, Class: dns.ClassINET, Ttl: ttl}
	for _, addr := range addrs {
		if q.Qtype == dns.TypeA && addr.Is4() {
			reply.Answer = append(reply.Answer, &dns.A{Hdr: header, A: addr.AsSlice()})
		} else if q.Qtype == dns.TypeAAAA && addr.Is6() {
			reply.Answer = append(reply.Answer, &dns.AAAA{Hdr: header, AAAA: addr.AsSlice()})
		}
	}
	if len(addrs) == 0 && !strings.EqualFold(q.Name, d.zone) {
		reply.Rcode = dns.RcodeNameError
	}
	if len(reply.Answer) == 0 && inZone {
		// This tells a cache how long to remember that there is nothing.
		header.Name, header.Rrtype = d.zone, dns.TypeSOA
		reply.Ns = []dns.RR{&dns.SOA{Hdr: header, Ns: d.zone, Mbox: "hostmaster." + d.zone, Serial: 1, Minttl: ttl}}
	}
	if query.IsEdns0() != nil {
		const safeSize = 1232
		reply.SetEdns0(safeSize, false)
	}
	return reply
}
