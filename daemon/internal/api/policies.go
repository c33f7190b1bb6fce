package api

import (
	"errors"
	"fmt"
	"net/http"
	"slices"

	"twill/daemon/internal/source"
	"twill/internal/policy"
	"twill/internal/policy/review"
	"twill/internal/reconcile/publish"
)

func (s *Server) serveSurvey(w http.ResponseWriter, r *http.Request) {
	kubernetes, ok := s.in.Store.(*source.Kubernetes)
	if !ok {
		done(w, errors.New("this node's cluster keeps its policies in etcd"))
		return
	}
	survey := kubernetes.SurveyPolicies(r.Context())
	survey.On = s.in.WantsPolicy.Last()
	reply(w, http.StatusOK, survey)
}

// whenReviewed serves a request about the policies that the daemon holds.
func (s *Server) whenReviewed(serve func(w http.ResponseWriter, r *http.Request, c *review.Cluster, unenforcedOn []string)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		policies, inventory := s.in.Policies.All(), s.in.Policies.Inventory()
		known := min(inventory.Pods.Extent(), inventory.Namespaces.Extent(), inventory.Nodes.Extent()) != publish.Unknown
		switch {
		case !s.in.WantsPolicy.Last():
			done(w, errors.New("network policy is off on this node, so it reads no policy; see `twill doctor`, or use kubectl"))
		case policies.Extent() == publish.Unknown, policies.Len() > 0 && !known:
			done(w, errors.New("the network policies and their pods have not been read yet; `twill status` says why"))
		case s.in.Plan.Last().ShowsClients():
			serve(w, r, review.New(inventory), nil)
		default:
			serve(w, r, review.New(inventory), []string{s.settings.NodeName})
		}
	}
}

func (s *Server) servePolicies(w http.ResponseWriter, _ *http.Request, c *review.Cluster, unenforcedOn []string) {
	listed := []review.Summary{}
	for _, p := range s.in.Policies.All().All() {
		listed = append(listed, c.Summary(p, unenforcedOn))
	}
	slices.SortFunc(listed, func(a, b review.Summary) int { return a.ID().Compare(b.ID()) })
	reply(w, http.StatusOK, listed)
}

func (s *Server) servePolicy(w http.ResponseWriter, r *http.Request, c *review.Cluster, unenforcedOn []string) {
	id := policy.ID{Namespace: r.FormValue("namespace"), Name: r.FormValue("name")}
	if p, exists := s.in.Policies.All().Get(id); exists {
		reply(w, http.StatusOK, c.Detail(p, unenforcedOn))
	} else {
		done(w, fmt.Errorf("there is no policy %q", id))
	}
}
