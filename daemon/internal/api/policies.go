package api

import (
	"errors"
	"net/http"

	"twill/daemon/internal/source"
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
