package kubernetes

import (
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/internal/node/podrun"
	"twill/svc"
)

// The cases share an API server, which is slow to start. Each has a namespace of its name.
func TestPolicyFromTheAPI(t *testing.T) {
	kernelEngines(t, func(t *testing.T, c isolated) {
		for _, each := range []struct {
			name string
			test func(*testing.T, isolated)
		}{
			{"labels", changesOfLabels},
			{"host", aPodOfTheHostIsItsNode},
			{"api", theAPIServerAsAPeer},
			{"start", isolatedFromTheFirstPacket},
			{"job", theAddressOfAFinishedPod},
			{"twin", aPodNamedAsItsNamespace},
			{"stateful", aPodMadeAgainUnderItsName},
			{"tiers", theDefinitionComesAndGoes},
		} {
			t.Run(each.name, func(t *testing.T) {
				c.namespace(t, each.name, "")
				each.test(t, c)
			})
		}
	})
}

func changesOfLabels(t *testing.T, c isolated) {
	const spec = `podSelector: {matchLabels: {role: server}}, ingress: [{ports: [{port: %s}, {port: %d, protocol: UDP}],
  from: [{namespaceSelector: {matchLabels: {team: blue}}, podSelector: {matchLabels: {role: friend}}}]}]`
	const sidecar = `initContainers: [{name: side, image: none, restartPolicy: Always, ports: [{name: echo, containerPort: 8080}]}]`
	c.namespace(t, "clients", "team: blue")
	server := c.start(t, c.declare(t, 0, "labels/server", "server", sidecar))
	near, far := c.run(t, 0, "clients/near", "stranger"), c.run(t, 1, "clients/far", "stranger")
	paths := slices.Concat(echoes(near.Host, server.Host), echoes(far.Host, server.Host))
	relabel := func(role string) {
		c.declare(t, 0, "clients/near", role, "")
		c.declare(t, 1, "clients/far", role, "")
	}
	awaitAllowed(t, paths)
	at := c.Kube.Apply(t, networkPolicy("labels", fmt.Sprintf(spec, "echo", labtest.EchoPort)))
	awaitDenied(t, paths)
	relabel("friend")
	awaitAllowed(t, paths)
	c.shows(t, "labels/rules", "now: labels/server", "now: clients/far, clients/near")
	labtest.Contains(t, labtest.Twill(t, c.Nodes[1], "policy", "list"), "labels/rules", "role=server")
	for _, line := range []string{"policy delete labels/rules", "policy create a --to a=b", "policy list -o yaml"} {
		_, err := c.Nodes[0].Twill(strings.Fields(line)...)
		labtest.Refused(t, err, "use kubectl")
	}

	for _, step := range []struct{ deny, allow func() }{
		{func() { relabel("stranger") }, func() { relabel("friend") }},
		{func() { c.namespace(t, "clients", "team: red") }, func() { c.namespace(t, "clients", "team: blue") }},
		{
			func() { c.Kube.Apply(t, networkPolicy("labels", fmt.Sprintf(spec, "other", 1))) },
			func() { c.declare(t, 0, "labels/server", "free", sidecar) },
		},
		{func() { c.declare(t, 0, "labels/server", "server", sidecar) }, func() { c.Kube.Delete(t, at) }},
	} {
		step.deny()
		awaitDenied(t, paths)
		step.allow()
		awaitAllowed(t, paths)
	}
}

func aPodOfTheHostIsItsNode(t *testing.T, c isolated) {
	c.namespace(t, "outside", "")
	server, other, node := c.run(t, 0, "host/server", "server"), c.run(t, 0, "outside/other", "none"), c.Nodes[1]
	labtest.Serve(t, node.Host, labtest.EchoPort)
	c.report(t, c.declare(t, 1, "host/agent", "friend", "hostNetwork: true"), "Running", node.Addrs)
	c.Kube.Apply(t, networkPolicy("host", denyAll))
	awaitDenied(t, echoes(other.Host, server.Host))
	awaitAllowed(t, slices.Concat(echoes(node.Host, other.Host), echoes(c.Router, node.Host), echoes(c.Nodes[0].Host, server.Host)))

	friend := c.run(t, 1, "host/friend", "friend")
	c.Kube.Apply(t, networkPolicy("host", admitsFriends))
	awaitAllowed(t, echoes(friend.Host, server.Host))
	c.shows(t, "host/rules", "now: host/friend\n")
	labtest.Check(t, tryAll(false, echoes(node.Host, server.Host)))

	c.Kube.Apply(t, networkPolicy("host", `podSelector: {}, policyTypes: [Egress], egress: [{to: [{podSelector: {}}]}]`))
	awaitDenied(t, slices.Concat(echoes(friend.Host, node.Host), echoes(friend.Host, other.Host)))
	awaitAllowed(t, echoes(friend.Host, server.Host))
}

func theAPIServerAsAPeer(t *testing.T, c isolated) {
	client, api := c.run(t, 0, "api/client", "none"), c.Router.Addrs[0]
	// The router has no route back to a pod unless it is given one.
	labtest.Check(t, c.Router.Route(client.Addrs[0], c.Nodes[0].Host))
	labtest.Serve(t, c.Router, labtest.EchoPort)
	others := echoes(client.Host, c.Router)[:2]
	awaitAllowed(t, others)
	c.Kube.Apply(t, networkPolicy("api", fmt.Sprintf(
		`podSelector: {}, policyTypes: [Egress], egress: [{to: [{ipBlock: {cidr: %s/32}}], ports: [{port: 6443}]}]`, api)))
	awaitDenied(t, others)
	labtest.Contains(t, labtest.Get(t, client.Host, netip.MustParseAddrPort("10.96.0.1:443"), "/"), "HTTP request to an HTTPS server")
}

func send(from *lab.Host, to netip.Addr, port uint16) error {
	return from.Do(func() error {
		conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(to, port)))
		if err != nil {
			return err
		}
		defer conn.Close()
		_, err = conn.Write([]byte("hello"))
		return err
	})
}

// addresses returns those with a number in a node's subnets.
func (c isolated) addresses(node int, number byte) (addrs []netip.Addr) {
	for _, subnet := range c.Kube.PodCIDRs(c.Nodes[node]) {
		raw := subnet.Addr().AsSlice()
		raw[len(raw)-1] = number
		addr, _ := netip.AddrFromSlice(raw)
		addrs = append(addrs, addr)
	}
	return addrs
}

// received counts the datagrams that a host has had for ports on which nothing listens.
func received(t *testing.T, h *lab.Host) string {
	t.Helper()
	return labtest.Sh(t, h, "nstat -as UdpNoPorts Udp6NoPorts")
}

func isolatedFromTheFirstPacket(t *testing.T, c isolated) {
	const pods, first, discard = 6, 100, 9
	c.namespace(t, "flood", "")
	flooders := []*kubePod{c.run(t, 0, "flood/near", "none"), c.run(t, 1, "flood/far", "none")}
	c.Kube.Apply(t, networkPolicy("start", denyAll))
	c.shows(t, "start/rules")
	flood := labtest.Repeat(1000/labtest.Slowdown(), 4, func(n int) error {
		_ = send(flooders[n%2].Host, c.addresses(0, byte(first+n/4%pods))[n/2%2], discard) // An address may be unreachable yet.
		return nil
	})
	defer flood.Stop(t, 0)
	var started []*kubePod
	for i := range pods {
		p := c.declare(t, 0, fmt.Sprint("start/new-", i), "none", "")
		p.spec.Addrs = c.addresses(0, byte(first+i))
		p.Pod = labtest.PodOf(t, p.node, p.spec)
		for _, addr := range slices.Concat(flooders[0].Addrs, flooders[1].Addrs) {
			labtest.Check(t, send(p.Host, addr, discard))
		}
		started = append(started, p)
	}
	flood.Await(t, 200/labtest.Slowdown())
	for _, p := range slices.Concat(started, flooders) {
		if counts := received(t, p.Host); strings.Contains(counts, "NoPorts") {
			t.Errorf("%s has had datagrams:\n%s", p.Name, counts)
		}
	}
	// Without the isolation, datagrams are counted both ways.
	c.Kube.Apply(t, networkPolicy("start", `podSelector: {}, ingress: [{}]`))
	labtest.Eventually(t, func() error {
		for _, addr := range flooders[1].Addrs {
			labtest.Check(t, send(started[0].Host, addr, discard))
		}
		if counts := received(t, started[0].Host) + received(t, flooders[1].Host); strings.Count(counts, "NoPorts") != 4 {
			return fmt.Errorf("two open pods have had only:\n%s", counts)
		}
		return nil
	})
}

func theAddressOfAFinishedPod(t *testing.T, c isolated) {
	c.Kube.Apply(t, networkPolicy("job", admitsFriends))
	servers := []*kubePod{c.run(t, 0, "job/near", "server"), c.run(t, 1, "job/far", "server")}
	addrs := c.addresses(0, 200)
	paths := func(p *kubePod) []path {
		return slices.Concat(echoes(p.Host, servers[0].Host), echoes(p.Host, servers[1].Host))
	}
	finish := func(p *kubePod) {
		labtest.Check(t, p.Remove(labtest.Context(t)))
		c.report(t, p, "Succeeded", addrs)
	}
	// Both pods ask from one port, so that the second would be taken for the first's connection.
	askAgain := func(p, server *kubePod) error {
		conn, err := p.DialFrom(netip.AddrPortFrom(addrs[0], 5000), lab.At(svc.UDP, server.Addrs[0], labtest.EchoPort), 3*labtest.Glance())
		labtest.Check(t, err)
		defer conn.Close()
		_, err = conn.Ask(0)
		return err
	}
	job := c.run(t, 0, "job/first", "friend", addrs...)
	awaitAllowed(t, paths(job))
	for _, server := range servers {
		labtest.Eventually(t, func() error { return askAgain(job, server) })
	}
	finish(job)
	c.shows(t, "job/rules", "now: no pod")

	heir := c.run(t, 0, "job/second", "stranger", addrs...)
	for _, server := range servers {
		if askAgain(heir, server) == nil {
			t.Errorf("the new pod has inherited a connection to %s", server.Name)
		}
	}
	labtest.Check(t, tryAll(false, paths(heir)))
	finish(heir)
	awaitAllowed(t, paths(c.run(t, 0, "job/third", "friend", addrs...)))
}

// podman names a container so, and such a one is no pod of the cluster.
func aPodNamedAsItsNamespace(t *testing.T, c isolated) {
	c.Kube.Apply(t, networkPolicy("twin", admitsFriends))
	c.shows(t, "twin/rules")
	friend, stranger := c.run(t, 0, "twin/a", "friend"), c.run(t, 0, "twin/b", "stranger")
	// Its addresses are not reported, so that only its name tells who it is.
	server := c.declare(t, 0, "twin/twin", "server", "")
	server.Pod = labtest.PodOf(t, server.node, server.spec)
	labtest.Check(t, tryAll(false, echoes(stranger.Host, server.Host)))
	awaitAllowed(t, echoes(friend.Host, server.Host))
}

func aPodMadeAgainUnderItsName(t *testing.T, c isolated) {
	c.Kube.Apply(t, networkPolicy("stateful", admitsFriends))
	near, far := c.run(t, 0, "stateful/near", "server"), c.run(t, 1, "stateful/far", "server")
	paths := func(p *kubePod) []path { return slices.Concat(echoes(p.Host, near.Host), echoes(p.Host, far.Host)) }
	old := c.run(t, 0, "stateful/db-0", "friend")
	awaitAllowed(t, paths(old))

	// While the API has only the old pod, the new one does not start under the old one's labels.
	_, err := old.node.AddPod(labtest.Context(t), podrun.Spec{Namespace: "stateful", Name: "db-0", UID: "another"})
	labtest.Refused(t, err, "stateful/db-0", "labels are not known")

	// After a forced delete, both run for a while.
	_, err = c.Kube.Do(http.MethodDelete, old.path+"?gracePeriodSeconds=0", "")
	labtest.Check(t, err)
	again := c.run(t, 0, "stateful/db-0", "stranger")
	labtest.Check(t, tryAll(false, paths(again)))
	labtest.Check(t, old.Remove(labtest.Context(t)))
	c.declare(t, 0, "stateful/db-0", "friend", "")
	awaitAllowed(t, paths(again))
}

func theDefinitionComesAndGoes(t *testing.T, c isolated) {
	c.namespace(t, "guests", "")
	server, client := c.run(t, 0, "tiers/server", "server"), c.run(t, 1, "guests/client", "none")
	in, out := echoes(client.Host, server.Host), echoes(server.Host, client.Host)
	admin := func(rules string) {
		c.Kube.Apply(t, `{apiVersion: policy.networking.k8s.io/v1alpha2, kind: ClusterNetworkPolicy, metadata: {name: admin},
  spec: {tier: Admin, priority: 5, subject: {namespaces: {matchLabels: {kubernetes.io/metadata.name: tiers}}}, `+rules+`}}`)
	}
	const everyone, unknown = "[{namespaces: {}}]", "[{serviceAccounts: {name: a}}]"
	at := define(t, c.Kube, "ClusterNetworkPolicy", "v1alpha2")
	for _, rules := range []string{
		"{action: Deny, from: " + everyone + "}",
		"{action: Accept, from: " + unknown + "}, {action: Deny, from: " + everyone + "}",
		"{action: Deny, from: " + unknown + "}",
		"{action: Pass, from: " + unknown + "}",
	} {
		admin("ingress: [" + rules + "]")
		awaitDenied(t, in)
		admin("ingress: [{action: Accept, from: " + everyone + "}]")
		awaitAllowed(t, in)
	}

	// Only the node that is labelled is denied.
	labtest.Serve(t, c.Nodes[0].Host, labtest.EchoPort)
	c.Kube.Register(t, c.Nodes[0], "east", c.Kube.PodCIDRs(c.Nodes[0]))
	admin("egress: [{action: Deny, to: [{nodes: {matchLabels: {topology.kubernetes.io/zone: east}}}]}]")
	awaitDenied(t, echoes(server.Host, c.Nodes[0].Host))
	awaitAllowed(t, out)

	admin("egress: [{action: Accept, to: [{domainNames: [example.org]}]}, {action: Deny, to: " + everyone + "}]")
	awaitDenied(t, out)
	c.Kube.Shows(t, events, "spec.egress[0].to[0].domainNames", "spec.ingress[0].from[0].serviceAccounts", `"kind":"ClusterNetworkPolicy"`)
	if all, err := c.Kube.Do(http.MethodGet, events, ""); strings.Count(all, "does not match by domain name") != 1 {
		t.Errorf("want one Event from both nodes (%v):\n%s", err, all)
	}

	c.Kube.Delete(t, at)
	awaitAllowed(t, out)
	for _, n := range c.Nodes {
		labtest.Check(t, n.Await(labtest.Context(t), func(s lab.Status) bool { return len(s.Problems) == 0 }))
	}
}

func TestPolicyOutlastsTheDaemonAndTheAPIServer(t *testing.T) {
	kernelEngines(t, func(t *testing.T, c isolated) {
		c.namespace(t, "shop", "")
		c.Kube.Apply(t, networkPolicy("shop", admitsFriends))
		// An API server that has just started must not seem to lack the definition.
		define(t, c.Kube, "ClusterNetworkPolicy", "v1alpha2")
		c.Kube.Apply(t, `{apiVersion: policy.networking.k8s.io/v1alpha2, kind: ClusterNetworkPolicy, metadata: {name: admin},
  spec: {tier: Admin, priority: 5, subject: {pods: {namespaceSelector: {}, podSelector: {matchLabels: {role: vault}}}},
    ingress: [{action: Deny, from: [{namespaces: {}}]}]}}`)
		server, vault := c.run(t, 0, "shop/server", "server"), c.run(t, 0, "shop/vault", "vault")
		var allowed, denied []path
		for node := range c.Nodes {
			friend, stranger := c.run(t, node, fmt.Sprint("shop/friend-", node), "friend"), c.run(t, node, fmt.Sprint("shop/stranger-", node), "none")
			allowed = append(allowed, echoes(friend.Host, server.Host)...)
			denied = slices.Concat(denied, echoes(stranger.Host, server.Host), echoes(friend.Host, vault.Host))
		}
		early, late := c.declare(t, 0, "shop/early", "server", ""), c.declare(t, 0, "shop/late", "server", "")
		awaitAllowed(t, allowed)
		awaitDenied(t, denied)
		rate := 100 / labtest.Slowdown()
		good := labtest.Repeat(rate, 50, func(n int) error {
			p := allowed[n%len(allowed)]
			_, err := p.from.Ask(p.to, labtest.Patience())
			return p.blame(err)
		})
		defer good.Stop(t, 0)
		bad := labtest.Repeat(rate, 50, func(n int) error { return denied[n%len(denied)].try(false) })
		defer bad.Stop(t, 0)
		goOn := func() {
			t.Helper()
			good.Await(t, 2*len(allowed))
			bad.Await(t, 2*len(denied))
		}
		n, stranger := c.Nodes[0], denied[0].from

		n.Kill()
		goOn()
		labtest.Start(t, n)
		goOn()
		labtest.Check(t, n.Stop())
		labtest.Start(t, n)
		c.shows(t, "shop/rules")

		t.Log("without the API server, a pod that the node has heard of starts isolated")
		c.Kube.Kill()
		labtest.Problem(t, n, "the API server at")
		early.Pod = labtest.PodOf(t, n, early.spec)
		labtest.Check(t, tryAll(false, echoes(stranger, early.Host)))

		t.Log("a daemon that starts now keeps the rules, and lets no pod start")
		n.Kill()
		labtest.Check(t, n.Start())
		labtest.Problem(t, n, "the API server at")
		_, err := n.AddPod(labtest.Context(t), late.spec)
		labtest.Refused(t, err, "polic")
		goOn()

		c.Kube.Start(t)
		c.shows(t, "admin", "shop/vault")
		labtest.Ready(t, n)
		c.start(t, late)
		labtest.Check(t, tryAll(false, slices.Concat(echoes(stranger, early.Host), echoes(stranger, late.Host))))
		awaitAllowed(t, echoes(allowed[0].from, late.Host))
		goOn()
	})
}
