package api

import (
	"cmp"
	"errors"
	"net/http"
	"slices"

	"twill/internal/netfilter/isolation"
	"twill/internal/node/localapi"
	"twill/internal/policy"
	"twill/internal/policy/review"
)

func (s *Server) serveVerdict(w http.ResponseWriter, r *http.Request) {
	q, err := localapi.DecodeQuestion(r.URL.Query())
	c := policy.Connection{Client: q.Client, Server: q.Server.Addr(), Port: q.Server.Port(), FromOwnNode: q.FromOwnNode}
	if err = errors.Join(err, c.Protocol.UnmarshalText([]byte(q.Protocol))); err != nil {
		reply(w, http.StatusBadRequest, localapi.Error{Reason: err.Error()})
		return
	}
	verdict, enforced := s.in.Enforcer.Judge(c)
	rulings := review.Rulings(verdict, c)
	reply(w, http.StatusOK, localapi.Verdict{Enforced: enforced, Egress: rulings[policy.Egress], Ingress: rulings[policy.Ingress]})
}

// policy returns nil on a node that has it turned off. Pods that share a name share their counts.
func (s *Server) policy() *localapi.Policy {
	state := s.in.Enforcement.Last()
	if !state.Enabled {
		return nil
	}
	p := &localapi.Policy{Count: state.Policies, Enforced: state.Enforced}
	if !state.Enforced {
		return p
	}
	counts, _ := isolation.Denials() // The enforcer reports a kernel that cannot be read.
	for _, pod := range state.Pods {
		for _, addr := range pod.Addrs {
			if counts[addr] == [2]uint64{} {
				continue
			}
			i, found := slices.BinarySearchFunc(p.Denials, pod.String(), func(d localapi.Denials, name string) int { return cmp.Compare(d.Pod, name) })
			if !found {
				p.Denials = slices.Insert(p.Denials, i, localapi.Denials{Pod: pod.String()})
			}
			p.Denials[i].Ingress += counts[addr][policy.Ingress]
			p.Denials[i].Egress += counts[addr][policy.Egress]
		}
	}
	return p
}
