package names

import (
	"net/netip"
	"strings"

	"github.com/miekg/dns"

	"twill/internal/reconcile/publish"
	"twill/svc"
)

// ttl is short, in seconds, so that a service that is made anew is soon found.
const ttl = 5

// A directory is the services' addresses by name.
type directory struct {
	// zone has a final dot.
	zone     string
	services *publish.Map[svc.ID, *svc.Service]
}

// lookup reads NAME, NAME.DOMAIN and NAME.NAMESPACE.DOMAIN. A bare NAME.NAMESPACE is left to the
// client's search list, or a service could hide any domain.
func (d directory) lookup(name string) (addrs []netip.Addr, inZone bool) {
	name = strings.ToLower(name)
	own, inZone := strings.CutSuffix(name, "."+d.zone)
	service, namespace, _ := strings.Cut(own, ".")
	id := svc.ID(service)
	if namespace != "" {
		id = svc.ID(namespace + "/" + service)
	}
	if s, exists := d.services.Get(id); exists && (inZone || namespace == "") && !strings.Contains(own, "/") {
		addrs = s.ClusterIPs
	}
	return addrs, inZone || name == d.zone
}

// answer returns nil for a question that is not about the cluster.
func (d directory) answer(query *dns.Msg) *dns.Msg {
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
