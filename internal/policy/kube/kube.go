// Package kube reads network policies from Kubernetes, with the pods, namespaces and nodes that they select among.
package kube

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"twill/internal/control/kubeapi"
	"twill/internal/policy"
)

// A Reader follows one cluster. Each of its watches goes on until its context ends, and its report hears why the news
// is stale, and nil once it is not.
type Reader struct {
	api *kubeapi.Client
	log *slog.Logger
}

// New returns one that asks nothing yet.
func New(api *kubeapi.Client, log *slog.Logger) *Reader { return &Reader{api: api, log: log} }

// A staleness joins the reports of several informers.
type staleness struct {
	report func(error)

	mu      sync.Mutex
	reasons []error
}

// reporter returns the report of one more informer.
func (s *staleness) reporter() func(error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	i := len(s.reasons)
	s.reasons = append(s.reasons, nil)
	return func(err error) {
		if refusal, ok := errors.AsType[*apierrors.StatusError](err); ok && apierrors.IsForbidden(err) {
			err = fmt.Errorf("network policy is on, and twill lacks the role for it: %w; "+
				"apply manifests/twill-policy.yaml, or set networkPolicy=on in the chart", refusal)
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		s.reasons[i] = err
		s.report(cmp.Or(s.reasons...))
	}
}

// idOf reads an informer's key.
func idOf(key string) policy.ID {
	if namespace, name, ok := strings.Cut(key, "/"); ok {
		return policy.ID{Namespace: namespace, Name: name}
	}
	return policy.ID{Name: key}
}
