package isolation

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/svc"
)

// A call is a connection between two named ends: pods such as x/a, node-1, node-2 and outside.
type call struct {
	from, to string
	// protocol is tcp, udp, sctp or ping.
	protocol  string
	port      uint16
	ipv6      bool
	byService bool
}

func (c call) is(protocol string, ports ...uint16) bool {
	return c.protocol == protocol && slices.Contains(ports, c.port)
}

// in reports a call to x/a, and out one from it.
func (c call) in() bool  { return c.to == "x/a" }
func (c call) out() bool { return c.from == "x/a" }

func of(namespace, end string) bool { return strings.HasPrefix(end, namespace+"/") }
func isPod(end string) bool         { return strings.Contains(end, "/") }

// A meaning is some policies, and the calls that they deny. All others must pass.
type meaning struct {
	name      string
	documents []string
	denies    func(call) bool
}

// webPorts holds the number that some pods give to the name "web".
var webPorts = map[string]uint16{"x/a": 80, "x/b": 81, "y/a": 81, "z/b": 80}

func meanings(w *world) []meaning {
	docs := func(all ...string) []string { return all }
	nothing := func(call) bool { return false }
	allIn := func(c call) bool { return c.in() }
	fromY := func(c call) bool { return c.in() && of("y", c.from) }
	inBut := func(admitted func(call) bool) func(call) bool {
		return func(c call) bool { return c.in() && !admitted(c) }
	}
	outBut := func(admitted func(call) bool) func(call) bool {
		return func(c call) bool { return c.out() && !admitted(c) }
	}
	from := func(peers string) string { return "ingress: [{from: [" + peers + "]}]" }
	egress := func(rule string) string { return "policyTypes: [Egress], egress: [{" + rule + "}]" }
	byY := func(action string) string { return "{action: " + action + ", from: [{namespaces: " + nsY + "}]}" }
	ingress := func(rules ...string) string { return "ingress: [" + strings.Join(rules, ", ") + "]" }

	closeX := np("close", "podSelector: {}, "+noIngress)
	admitY := np("admit", from("{namespaceSelector: "+nsY+"}"))
	bOn80, cOn81 := "{from: [{podSelector: "+podB+"}], ports: [{port: 80}]}", "{from: [{podSelector: "+podC+"}], ports: [{port: 81}]}"
	pairs := inBut(func(c call) bool { return c.from == "x/b" && c.is("tcp", 80) || c.from == "x/c" && c.is("tcp", 81) })
	toYA := "to: [{namespaceSelector: " + nsY + ", podSelector: " + podA + "}]"
	yA := w.pods["y/a"].Addrs[0]
	allButYA := np("wide", egress(fmt.Sprintf("to: [{ipBlock: {cidr: 0.0.0.0/0, except: [%s/32]}}]", yA)))
	passY := cnp("first", "Admin", 1, ingress(byY("Pass"), "{action: Deny, from: [{namespaces: {}}]}"))
	baselineDenyY := cnp("last", "Baseline", 1, ingress(byY("Deny")))
	podsButY := func(c call) bool { return c.in() && isPod(c.from) && !of("y", c.from) }
	denyNetworks := "{action: Deny, to: [{networks: [0.0.0.0/0]}]}"

	return []meaning{
		{"no ingress to a namespace", docs(closeX), func(c call) bool { return of("x", c.to) }},
		{"an empty rule allows all", docs(closeX, np("open", "podSelector: {}, ingress: [{}]")), nothing},
		{"without that rule", docs(closeX), func(c call) bool { return of("x", c.to) }},
		{"without any policy", nil, nothing},
		{"no egress", docs(np("p", "policyTypes: [Egress]")), func(c call) bool { return c.out() }},
		{"an egress rule implies both types", docs(np("p", "egress: [{ports: [{port: 80}]}]")),
			func(c call) bool { return c.in() || c.out() && !c.is("tcp", 80) }},
		{"rules of a type that is not listed", docs(np("p", noIngress+", egress: [{ports: [{port: 80}]}]")), allIn},
		{"a pod selector", docs(np("p", from("{podSelector: "+podB+"}"))), inBut(func(c call) bool { return c.from == "x/b" })},
		{"an empty pod selector", docs(np("p", from("{podSelector: {}}"))), inBut(func(c call) bool { return of("x", c.from) })},
		{"a namespace selector", docs(admitY), inBut(fromY)},
		{"an empty namespace selector", docs(np("p", from("{namespaceSelector: {}}"))), inBut(func(c call) bool { return isPod(c.from) })},
		{"both selectors in one peer", docs(np("p", from("{namespaceSelector: "+nsY+", podSelector: "+podB+"}"))),
			inBut(func(c call) bool { return c.from == "y/b" })},
		{"the same as two peers", docs(np("p", from("{namespaceSelector: "+nsY+"}, {podSelector: "+podB+"}"))),
			inBut(func(c call) bool { return of("y", c.from) || c.from == "x/b" })},
		{"expressions", docs(np("p", from(`{namespaceSelector: {matchExpressions: [{key: ns, operator: NotIn, values: ["y"]}]}, `+
			"podSelector: {matchExpressions: [{key: pod, operator: Exists}]}}"))), inBut(func(c call) bool { return isPod(c.from) && !of("y", c.from) })},
		{"a port without a protocol", docs(np("p", "ingress: [{ports: [{port: 80}]}]")), inBut(func(c call) bool { return c.is("tcp", 80) })},
		{"a protocol without a port", docs(np("p", "ingress: [{ports: [{protocol: UDP}]}]")), inBut(func(c call) bool { return c.protocol == "udp" })},
		{"a range", docs(np("p", "ingress: [{ports: [{port: 80, endPort: 81}, {protocol: SCTP, port: 80, endPort: 81}, {protocol: UDP, port: 80}]}]")),
			inBut(func(c call) bool { return c.is("tcp", 80, 81) || c.is("sctp", 80, 81) || c.is("udp", 80) })},
		{"each rule has its own ports", docs(np("p", ingress(bOn80, cOn81))), pairs},
		{"and so has each policy", docs(np("one", ingress(bOn80)), np("two", ingress(cOn81))), pairs},
		{"a named port is each server's own", docs(np("p", "podSelector: {}, ingress: [{ports: [{port: web}]}]")),
			func(c call) bool { return of("x", c.to) && !c.is("tcp", webPorts[c.to]) }},
		{"a name that no pod has", docs(np("p", "ingress: [{ports: [{port: nowhere}]}]")), allIn},
		{"egress to a named port", docs(np("p", egress("ports: [{port: web}]"))), outBut(func(c call) bool { return c.is("tcp", webPorts[c.to]) })},
		{"an exception", docs(allButYA), outBut(func(c call) bool { return !c.ipv6 && c.to != "y/a" })},
		{"an exception denies nothing", docs(allButYA, np("narrow", egress(fmt.Sprintf("to: [{ipBlock: {cidr: %s/32}}]", yA)))),
			outBut(func(c call) bool { return !c.ipv6 })},
		{"the client must allow it", docs(np("p", egress(toYA)), npIn(`"y"`, "q", "podSelector: "+podB+", "+from("{namespaceSelector: {}}"))),
			outBut(func(c call) bool { return c.to == "y/a" })},
		{"the server must allow it", docs(np("p", egress("")), npIn(`"y"`, "q", "podSelector: "+podB+", "+noIngress)),
			func(c call) bool { return c.to == "y/b" }},
		{"a service is judged by its endpoint", docs(np("p", egress(toYA+", ports: [{port: 80}]"))),
			outBut(func(c call) bool { return c.to == "y/a" && c.is("tcp", 80) })},
		{"and not by its own port or address", docs(np("p", egress("ports: [{port: 8080}]")),
			np("q", egress(fmt.Sprintf("to: [{ipBlock: {cidr: %s/32}}]", w.services["y/a"].ClusterIPs[0])))), outBut(nothing)},
		{"a pod that admits itself", docs(np("p", from("{podSelector: "+podA+"}"))), inBut(func(c call) bool { return c.out() })},
		{"nothing keeps the node out", docs(np("p", denyAll), cnp("all", "Admin", 0, ingress("{action: Deny, from: [{namespaces: {}}]}"))),
			func(c call) bool { return of("x", c.from) || of("x", c.to) }},
		{"one port of one host", docs(np("p", egress(fmt.Sprintf("to: [{ipBlock: {cidr: %s/32}}], ports: [{port: 80}]", w.Nodes[1].Addrs[0])))),
			outBut(func(c call) bool { return c.to == "node-2" && !c.ipv6 && c.is("tcp", 80) })},

		{"an Admin Deny is final", docs(admitY, cnp("first", "Admin", 1, ingress(byY("Deny")))), allIn},
		{"an Admin Accept is final", docs(np("p", noIngress), cnp("first", "Admin", 1, ingress(byY("Accept")))), inBut(fromY)},
		{"but not for the client", docs(np("p", noIngress), cnp("first", "Admin", 1, ingress(byY("Accept"))), npIn(`"y"`, "q", "policyTypes: [Egress]")),
			func(c call) bool { return c.from == "y/a" || c.in() && !fromY(c) }},
		{"the lower priority counts", docs(cnp("deny", "Admin", 50, ingress(byY("Deny"))), cnp("accept", "Admin", 60, ingress(byY("Accept")))), fromY},
		{"also after a change", docs(cnp("deny", "Admin", 50, ingress(byY("Deny"))), cnp("accept", "Admin", 40, ingress(byY("Accept")))), nothing},
		{"Deny before Accept", docs(cnp("both", "Admin", 1, ingress(byY("Deny"), byY("Accept")))), fromY},
		{"Accept before Deny", docs(cnp("both", "Admin", 1, ingress(byY("Accept"), byY("Deny")))), nothing},
		{"Pass leads to the Baseline", docs(passY, baselineDenyY), func(c call) bool { return c.in() && isPod(c.from) }},
		{"or to a NetworkPolicy", docs(passY, baselineDenyY, admitY), inBut(fromY)},
		{"or to nothing", docs(passY), podsButY},
		{"the Baseline cannot open an isolated pod", docs(cnp("last", "Baseline", 1, ingress(byY("Accept"))), np("p", noIngress)), allIn},
		{"a Baseline Pass allows", docs(cnp("last", "Baseline", 1, ingress(byY("Pass"), "{action: Deny, from: [{namespaces: {}}]}"))), podsButY},
		{"networks match pods and ping", docs(cnp("first", "Admin", 1, "egress: ["+denyNetworks+"]")), func(c call) bool { return c.out() && !c.ipv6 }},
		{"unless a Pass comes first", docs(cnp("first", "Admin", 1, "egress: [{action: Pass, to: [{namespaces: {}}]}, "+denyNetworks+"]")),
			func(c call) bool { return c.out() && !c.ipv6 && !isPod(c.to) }},
		{"a range of the nodes' ports", docs(cnp("first", "Admin", 1,
			"egress: [{action: Deny, to: [{nodes: {}}], protocols: [{tcp: {destinationPort: {range: {start: 80, end: 81}}}}]}]")),
			func(c call) bool { return c.out() && strings.HasPrefix(c.to, "node-") && c.is("tcp", 80, 81) }},
		{"a named port has its own protocol", docs(cnp("first", "Admin", 1,
			ingress("{action: Deny, from: [{namespaces: {}}], protocols: [{destinationNamedPort: dns}]}"))),
			func(c call) bool { return c.in() && isPod(c.from) && c.is("udp", 81) }},
	}
}

// A table is a world with three pods in each of x, y and z, and one in w, which has no labels.
type table struct {
	*world
	hosts     map[string]*lab.Host
	protocols []svc.Protocol
}

func newTable(t *testing.T, engine string) *table {
	w := &table{world: newWorld(t, labtest.On(engine, lab.Dual)), protocols: []svc.Protocol{svc.TCP, svc.UDP}}
	if w.Router.Serve(svc.SCTP, 1) == nil {
		w.protocols = append(w.protocols, svc.SCTP)
	}
	outside, err := w.AddOutsider("outside", 9)
	labtest.Check(t, err)
	w.hosts = map[string]*lab.Host{"node-1": w.Nodes[0].Host, "node-2": w.Nodes[1].Host, "outside": outside}
	for i, name := range strings.Fields("x/a x/b x/c y/a y/b y/c z/a z/b z/c w/a") {
		labels := []string{"port.dns=81.udp"}
		if port := webPorts[name]; port != 0 {
			labels = append(labels, fmt.Sprint("port.web=", port))
		}
		w.pods[name] = labtest.PodOf(t, w.Nodes[i%2], spec(name, labels...))
		w.hosts[name] = w.pods[name].Host
		w.expose(t, name, w.protocols, 80, 81)
	}
	for _, h := range w.hosts {
		for _, protocol := range w.protocols {
			for port := uint16(79); port <= 82; port++ {
				labtest.Check(t, h.Serve(protocol, port))
			}
		}
	}
	for _, addr := range w.pods["x/a"].Addrs {
		labtest.Check(t, outside.Route(addr, w.Nodes[0].Host))
	}
	w.apply(t, namespace("x", "ns: x"), namespace(`"y"`, `ns: "y"`), namespace("z", "ns: z"))
	w.Settle(t)
	return w
}

// calls returns those to and from x/a, and some between others. Short of the full matrix, each is made in only one
// of the ways that it can be, and a turn says which.
func (w *table) calls(turn int) (all []call) {
	pairs := [][2]string{{"y/a", "x/b"}, {"x/b", "y/b"}, {"z/a", "z/b"}}
	for _, other := range slices.Sorted(maps.Keys(w.hosts)) {
		pairs = append(pairs, [2]string{"x/a", other})
		if other != "x/a" {
			pairs = append(pairs, [2]string{other, "x/a"})
		}
	}
	for _, pair := range pairs {
		kinds := []call{{protocol: "ping"}}
		for _, protocol := range w.protocols {
			kinds = append(kinds, call{protocol: protocol.String(), port: 80}, call{protocol: protocol.String(), port: 81})
		}
		if pair[0] == "x/b" || strings.HasPrefix(pair[1], "node-") {
			kinds = append(kinds, call{protocol: "tcp", port: 79}, call{protocol: "tcp", port: 82})
		}
		for _, c := range kinds {
			c.from, c.to = pair[0], pair[1]
			ways := 2
			if (isPod(c.from) || c.from == "node-1") && isPod(c.to) && (c.port == 80 || c.port == 81) {
				ways = 4
			}
			turn++
			for way := range ways {
				if c.ipv6, c.byService = way%2 == 1, way >= 2; labtest.FullMatrix() || way == turn%ways {
					all = append(all, c)
				}
			}
		}
	}
	return all
}

func (w *table) attempt(c call, denies func(call) bool) attempt {
	family := 0
	if c.ipv6 {
		family = 1
	}
	from, at := w.hosts[c.from], netip.AddrPortFrom(w.hosts[c.to].Addrs[family], c.port)
	if c.byService {
		at = netip.AddrPortFrom(w.services[c.to].ClusterIPs[family], servicePortOffset+c.port)
	}
	unjudged := c.from == c.to && !c.byService || c.from == "node-1" && c.in()
	a := attempt{try: func(patience time.Duration) error { return ping(from, at.Addr(), patience) }}
	var protocol svc.Protocol
	if protocol.UnmarshalText([]byte(c.protocol)) == nil {
		a = asking(from, svc.Frontend{Addr: at, Protocol: protocol}, false)
	}
	a.name, a.allowed = fmt.Sprintf("%+v", c), unjudged || !denies(c)
	return a
}

func TestWhatPoliciesMean(t *testing.T) {
	kernelEngines(t, func(t *testing.T, engine string) {
		w := newTable(t, engine)
		for turn, m := range meanings(w.world) {
			t.Run(m.name, func(t *testing.T) {
				w.only(t, m.documents...)
				var attempts []attempt
				for _, c := range w.calls(turn) {
					attempts = append(attempts, w.attempt(c, m.denies))
				}
				await(t, attempts)
			})
		}
	})
}
