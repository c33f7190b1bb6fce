package trace

import (
	"context"
	"errors"
	"fmt"
	"time"

	"twill/internal/diagnose"
	"twill/internal/node/layout"
	"twill/internal/node/localapi"
	"twill/internal/policy"
)

// judge puts a connection to network policy where a node does: after its DNAT, and before its masquerade. The daemon
// gives the verdict, for the other nodes too.
func (w *walker) judge() {
	client, server := w.packet.From.Addr(), w.packet.To
	leaves, arrives := w.at.hasPod(client), w.at.hasPod(server.Addr())
	if w.sample || !leaves && !arrives {
		return
	}
	q := localapi.Question{Client: client, Server: server, Protocol: w.packet.Protocol.String(), FromOwnNode: w.at.isOwn(client)}
	verdict, err := w.ask(q)
	installed := w.rules.HasPolicy()
	switch {
	case verdict.Enforced && w.at.here && !installed:
		w.add(Hop{Kind: Policy, Summary: "no network policy", Object: "table " + layout.PolicyTable, Command: "nft list tables",
			Fault: w.node.Restore(diagnose.Found(diagnose.WrongRules, "The rules of network policy are missing").Seen("Every pod of this node is open"))})
	case !verdict.Enforced && installed:
		w.unjudged = errors.Join(errors.New("network policy is in force, and only a daemon that has read the policies can say what they allow"), err)
	case verdict.Enforced:
		if leaves {
			w.rule(policy.Egress, verdict.Egress)
		}
		if arrives {
			w.rule(policy.Ingress, verdict.Ingress)
		}
	}
}

func (t *Tracer) ask(q localapi.Question) (localapi.Verdict, error) {
	if !t.node.Running {
		return localapi.Verdict{}, nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), verdictPatience)
	defer cancel()
	return localapi.Get[localapi.Verdict](ctx, t.node.Paths.Socket(), localapi.PathVerdict+"?"+q.Encode())
}

// verdictPatience is longer than a node takes to load all its policies.
const verdictPatience = 15 * time.Second

func (w *walker) rule(way policy.Direction, r *localapi.Ruling) {
	if r == nil {
		w.add(Hop{Kind: Policy, State: Ends, Summary: "network policy knows no pod at the address",
			Fault: diagnose.Found(diagnose.PolicyDenies, "Network policy drops the packet").
				Seen("While a policy exists, %s drops what is to or from an address of its subnet that no known pod has", w.at.name).
				Fix("If a pod has the address, see `twill status` on that node")})
		return
	}
	hop := Hop{Kind: Policy, Summary: fmt.Sprintf("network policy allows the %s of %s", way, r.Pod), Notes: []string{"why: " + r.Reason}, Ruling: r}
	if r.Denied {
		hop.State, hop.Summary = Ends, fmt.Sprintf("network policy denies the %s of %s", way, r.Pod)
		hop.Fault = diagnose.Found(diagnose.PolicyDenies, "Network policy denies the %s of %s", way, r.Pod).Seen("Why: %s", r.Reason)
		if program := map[bool]string{true: "kubectl", false: "twill"}[w.node.Kubernetes]; r.Admission != "" {
			hop.Fault.Fix("If that is not meant, this policy would admit it", diagnose.Shell("echo %s | "+program+" apply -f -", r.Admission))
		} else {
			hop.Fault.Fix("If that is not meant, change that rule, or put one before it", diagnose.Shell("twill policy show %s", r.Policies[0]))
		}
	}
	w.add(hop)
}
