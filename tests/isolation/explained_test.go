package isolation

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"testing"

	"twill/internal/diagnose/trace"
	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/svc"
)

func traced(t *testing.T, n *lab.Node, from string, to svc.Frontend) (path *trace.Trace) {
	t.Helper()
	out, err := n.Twill("trace", "-o", "json", from, fmt.Sprint(to.Addr, "/", to.Protocol))
	if json.Unmarshal([]byte(out), &path) != nil {
		t.Fatal(err)
	}
	return path
}

// notes returns all that a trace says of policy.
func notes(path *trace.Trace) (text string) {
	for _, hop := range path.There {
		if hop.Kind == trace.Policy {
			text += fmt.Sprintln(hop.Summary, hop.Notes)
		}
	}
	return text
}

func TestTraceNamesTheRuleOrPrintsOne(t *testing.T) {
	kernelEngines(t, func(t *testing.T, engine string) {
		w := newTrio(t, labtest.On(engine, lab.IPv4))
		n, stranger, at := w.Nodes[0], w.strangers[1], lab.At(svc.TCP, w.server.Addrs[0], 80)
		service := lab.At(svc.TCP, w.expose(t, "x/a", tcpAndUDP, 80).ClusterIPs[0], servicePortOffset+80)
		w.Settle(t)
		w.apply(t, admitB, np("quiet", "podSelector: "+podC+", policyTypes: [Egress]"),
			cnp("first", "Admin", 1, "ingress: [{name: no-dns, action: Deny, from: [{namespaces: {}}], protocols: [{udp: {destinationPort: {number: 53}}}]}]"))
		await(t, w.verdicts())
		client := w.admitted[0].Addrs[0].String()
		labtest.Contains(t, notes(traced(t, n, client, service)), "allows the ingress of x/x-a", "rule ingress[0] of NetworkPolicy x/p")
		labtest.Contains(t, notes(traced(t, n, client, lab.At(svc.UDP, at.Addr.Addr(), 53))),
			"denies the ingress", `rule ingress[0] ("no-dns") of ClusterNetworkPolicy first, in the Admin tier, says Deny`)

		// Each end's printed policy admits the connection there, and nothing else.
		for _, reason := range []string{"isolated by x/quiet, and no rule admits this server", "isolated by x/p, and no rule admits this client"} {
			var path *trace.Trace
			labtest.Eventually(t, func() error {
				if path = traced(t, n, stranger.Addrs[0].String(), at); !strings.Contains(notes(path), reason) {
					return fmt.Errorf("want %q in %s", reason, notes(path))
				}
				return nil
			})
			labtest.Script(t, n.Host, n, path.Fault().Fault.Commands[0])
		}
		await(t, []attempt{asking(stranger.Host, at, true), asking(stranger.Host, lab.At(svc.UDP, at.Addr.Addr(), 80), false)})
		labtest.Contains(t, labtest.Twill(t, n, "doctor"), "Nothing is wrong")

		labtest.Script(t, n.Host, n, "twill pause --for 1m; nft delete table inet twill_policy")
		labtest.Contains(t, traced(t, n, client, at).Fault().Fault.Summary, "rules of network policy are missing")
		labtest.Twill(t, n, "pause", "--for", "0")
		await(t, []attempt{asking(stranger.Host, lab.At(svc.UDP, at.Addr.Addr(), 80), false), asking(w.Nodes[1].Host, at, false)})
		n.Kill()
		labtest.Contains(t, traced(t, n, client, at).Unread, "network policy is in force")
	})
}

func TestDenialsAreCountedAndNotLogged(t *testing.T) {
	kernelEngines(t, func(t *testing.T, engine string) {
		w := newTrio(t, labtest.On(engine, lab.Dual))
		n := w.Nodes[0]
		w.apply(t, admitB, np("quiet", "policyTypes: [Egress]"))
		// A connection that is made just before the rules and then cut would send its FIN again and again, and be counted.
		labtest.Eventually(t, func() error {
			if labtest.Metric(t, n, "twill_policy_enforced") != 1 {
				return errors.New("policy is not enforced")
			}
			return nil
		})
		await(t, w.verdicts())
		count := func(direction string) float64 {
			return labtest.Metric(t, n, `twill_policy_denied_packets_total{direction="`+direction+`",pod_name="x/x-a"}`)
		}
		flood := func(from, to *lab.Pod, packets int) {
			conn := listen(t, from.Host, 0)
			for i := range packets {
				_, err := conn.WriteToUDPAddrPort(nil, lab.At(svc.UDP, to.Addrs[i%2], 80).Addr)
				labtest.Check(t, err)
			}
		}
		labtest.Check(t, volley(reaching(w.server.Host, w.strangers[0], false))) // It has to learn its neighbours.
		in, out, log := count("ingress"), count("egress"), n.Log()
		flood(w.strangers[0], w.server, 2000)
		flood(w.server, w.strangers[0], 30)
		labtest.Eventually(t, func() error {
			if in, out := count("ingress")-in, count("egress")-out; in != 2000 || out != 30 {
				return fmt.Errorf("%v packets are counted on their way in, and %v on their way out", in, out)
			}
			return nil
		})
		if more := strings.TrimPrefix(n.Log(), log); strings.Count(more, "\n") > 10 {
			t.Errorf("the log has grown by %s", more)
		}
		labtest.Contains(t, labtest.Twill(t, n, "status"), "2, enforced", "packets to x/x-a")
	})
}
