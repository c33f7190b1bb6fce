package isolation

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/internal/linux/conntrack"
	"twill/svc"
)

// handles lists the node's rules for policy with their handles, which change if a rule is written again.
func handles(t *testing.T, n *lab.Node) string {
	return labtest.Script(t, n.Host, n, "nft -a -s -t list table inet twill_policy; nft -a -s -t list table bridge twill_guard")
}

func TestVerdictsHoldThroughRestartsAndOutages(t *testing.T) {
	kernelEngines(t, func(t *testing.T, engine string) {
		w := newTrio(t, labtest.On(engine, lab.Dual))
		n := w.Nodes[0]
		w.apply(t, admitB, np("new", "podSelector: {matchLabels: {pod: new}}, "+noIngress))
		await(t, w.verdicts())
		rules := handles(t, n)
		load := labtest.Repeat(4, 1, func(int) error { return volley(w.verdicts()) })
		restart := func(between func()) {
			n.Kill()
			between()
			load.Await(t, 1)
			labtest.Start(t, n)
			load.Await(t, 2)
		}
		restart(func() {})
		if now := handles(t, n); now != rules {
			t.Errorf("a restart has changed the rules from\n%s\nto\n%s", rules, now)
		}

		labtest.Eventually(t, func() error { _, err := os.Stat(n.Paths.SavedInventory()); return err })
		restart(w.StopEtcd)
		isolated := w.addPod(t, 0, "x/new")
		labtest.Check(t, volley(reaching(w.admitted[0].Host, isolated, false)))
		labtest.Check(t, volley(reaching(isolated.Host, w.admitted[0], true)))

		restart(func() { labtest.Check(t, os.Remove(n.Paths.SavedPolicies())) })
		labtest.Problem(t, n, "the kernel enforces network policy", "no pod starts")
		_, err := n.AddPod(labtest.Context(t), spec("x/late", "pod=new"))
		labtest.Refused(t, err, "network policy", "until the store answers")

		labtest.Check(t, w.StartEtcd(labtest.Context(t)))
		labtest.Check(t, n.Await(labtest.Context(t), func(s lab.Status) bool { return len(s.Problems) == 0 }))
		labtest.Check(t, volley(reaching(w.admitted[0].Host, w.addPod(t, 0, "x/late", "pod=new"), false)))
		load.Stop(t, 0)
	})
}

func TestPolicyIsRepaired(t *testing.T) {
	kernelEngines(t, func(t *testing.T, engine string) {
		w := newTrio(t, labtest.On(engine, lab.Dual))
		n := w.Nodes[0]
		w.apply(t, admitB, np("ranges", "policyTypes: [Egress], egress: [{to: [{ipBlock: {cidr: 10.0.0.0/8, except: [10.1.0.0/16]}}, "+
			"{podSelector: {}}], ports: [{port: 1}, {port: 5, endPort: 9}, {port: web}]}]"))
		await(t, w.verdicts())
		to := []netip.AddrPort{netip.AddrPortFrom(w.server.Addrs[0], 80)}
		for i, damage := range []string{
			"nft flush ruleset",
			"ip link set cni0 type bridge nf_call_iptables 0 nf_call_ip6tables 0",
			"nft flush chain inet twill_policy postrouting",
			fmt.Sprintf("nft 'delete element inet twill_policy ingress4 {%s}; add element inet twill_policy ingress4 {%[1]s: accept}'", w.server.Addrs[0]),
		} {
			if i > 1 && labtest.Slowdown() > 1 && !labtest.FullMatrix() {
				break
			}
			t.Log(damage)
			labtest.Script(t, n.Host, n, "twill pause --for 1m; sysctl -qw net.bridge.bridge-nf-call-iptables=0 net.bridge.bridge-nf-call-ip6tables=0; "+damage)
			inTheGap := dial(t, w.strangers[:1], to)
			labtest.Twill(t, n, "pause", "--for", "0")
			await(t, w.verdicts())
			labtest.Check(t, volley(talking(inTheGap, false)))
		}

		// Debian's own service saves and loads the rules so.
		n.Kill()
		labtest.Script(t, n.Host, n, `rules=$(nft list ruleset); nft flush ruleset; echo "$rules" | nft -f -`)
		labtest.Check(t, volley(w.verdicts()))
		labtest.Start(t, n)
		await(t, w.verdicts())
	})
}

func TestNoPodStartsWhileTheRulesAreGone(t *testing.T) {
	parallel(t)
	labtest.Costly(t)
	w := newTrio(t, labtest.On("nftables", lab.IPv4))
	n := w.Nodes[0]
	w.apply(t, admitB)
	await(t, w.verdicts())
	labtest.Script(t, n.Host, n, "twill pause --for 1m; nft delete table inet twill_policy")
	_, err := n.AddPod(labtest.Context(t), spec("x/late", "pod=a"))
	labtest.Refused(t, err, "network policy", "twill pause --for 0")
}

func TestALostEntryDoesNotTurnAConnectionRound(t *testing.T) {
	parallel(t)
	labtest.Costly(t)
	w := newTrio(t, labtest.On("nftables", lab.IPv4))
	var server net.Listener
	labtest.Check(t, w.server.Do(func() (err error) { server, err = net.Listen("tcp", ":7000"); return err }))
	defer server.Close()
	var client net.Conn
	labtest.Check(t, w.strangers[0].Do(func() (err error) { client, err = net.Dial("tcp", fmt.Sprint(w.server.Addrs[0], ":7000")); return err }))
	defer client.Close()
	served, err := server.Accept()
	labtest.Check(t, err)
	defer served.Close()
	w.apply(t, admitB)
	await(t, w.verdicts())
	labtest.Check(t, w.Nodes[0].Do(func() error { return conntrack.Forget(func(netip.Addr) bool { return true }) }))
	_, err = served.Write([]byte("secret"))
	labtest.Check(t, errors.Join(err, client.SetDeadline(time.Now().Add(labtest.Glance()))))
	if _, err := client.Read(make([]byte, 1)); !isTimeout(err) {
		t.Errorf("the denied client's read ends with %v", err)
	}
}

// NodeLocal DNSCache turns conntrack off for its address.
func TestUntrackedPacketsAreJudgedToo(t *testing.T) {
	parallel(t)
	labtest.Costly(t)
	w := newTrio(t, labtest.On("nftables", lab.IPv4))
	n, cache := w.Nodes[0], netip.MustParseAddr("169.254.20.10")
	labtest.Script(t, n.Host, n, strings.ReplaceAll(`ip address add @/32 dev lo
		nft 'table ip cache {
			chain in { type filter hook prerouting priority raw; ip daddr @ notrack; udp dport 80 notrack; }
			chain out { type filter hook output priority raw; ip saddr @ notrack; }
		}'`, "@", cache.String()))
	for _, port := range []uint16{53, 54} {
		labtest.Check(t, n.ServeAt(svc.UDP, netip.AddrPortFrom(cache, port)))
	}
	w.apply(t, np("p", "egress: [{to: [{ipBlock: {cidr: 169.254.20.10/32}}], ports: [{protocol: UDP, port: 53}]}]"))
	await(t, reaching(w.strangers[0].Host, w.server, false), []attempt{
		asking(w.server.Host, lab.At(svc.UDP, cache, 53), true),
		asking(w.server.Host, lab.At(svc.UDP, cache, 54), false),
	})
}
