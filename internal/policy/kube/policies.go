package kube

import (
	"context"
	"math"
	"sync"
	"time"

	networkingv1 "k8s.io/api/networking/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/wait"

	"twill/internal/control/kubeapi"
	"twill/internal/policy"
	"twill/internal/reconcile/publish"
	"twill/internal/reconcile/unwind"
)

// The resources, and the definition of the second.
const (
	networkPolicies = "networkpolicies"
	clusterPolicies = "clusternetworkpolicies"
	definitionName  = clusterPolicies + ".policy.networking.k8s.io"
)

// WatchPolicies publishes nothing until it has both the NetworkPolicies and the ClusterNetworkPolicies, of which a
// cluster without their definition has none.
func (r *Reader) WatchPolicies(ctx context.Context, to *policy.Policies, report func(error)) {
	var wg sync.WaitGroup
	defer unwind.Wait(&wg)
	all, stale := &policySet{reader: r, to: to}, &staleness{report: report}
	wg.Go(func() {
		kubeapi.Informer[*networkingv1.NetworkPolicy, *entry]{
			Group:    r.api.Networking,
			Resource: networkPolicies,
			Paged:    true,
			Example:  new(networkingv1.NetworkPolicy),
			Trim:     namespacedEntry,
			Apply:    func(c kubeapi.Change[*entry]) { all.take(&all.namespaced, c) },
			Report:   stale.reporter(),
		}.Run(ctx, r.api)
	})
	r.watchClusterPolicies(ctx, func(c kubeapi.Change[*entry]) { all.take(&all.cluster, c) }, stale.reporter())
}

// watchClusterPolicies outlasts their definition's coming and going.
func (r *Reader) watchClusterPolicies(ctx context.Context, apply func(kubeapi.Change[*entry]), report func(error)) {
	// A new definition is served a moment after it is stored, and one without twill's version never is.
	brief := wait.Backoff{Duration: 100 * time.Millisecond, Cap: 5 * time.Second, Factor: 2, Jitter: 0.2, Steps: math.MaxInt32}
	for pause := brief; ctx.Err() == nil; {
		served, stop := context.WithCancel(ctx)
		kubeapi.Informer[*kubeapi.Custom, *entry]{
			Group:    r.api.Policy,
			Resource: clusterPolicies,
			Paged:    true,
			Example:  new(kubeapi.Custom),
			Trim:     clusterEntry,
			Apply: func(c kubeapi.Change[*entry]) {
				pause = brief
				apply(c)
			},
			Report: func(err error) {
				if apierrors.IsNotFound(err) {
					stop()
				} else {
					report(err)
				}
			},
		}.Run(served, r.api)
		stop()
		if ctx.Err() != nil {
			return
		}
		apply(kubeapi.Change[*entry]{Full: true})
		report(nil)
		r.awaitDefinition(ctx)
		select {
		case <-ctx.Done():
		case <-time.After(pause.Step()):
		}
	}
}

// awaitDefinition returns once ClusterNetworkPolicy is defined, or as soon as it cannot tell.
func (r *Reader) awaitDefinition(ctx context.Context) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	kubeapi.Informer[*kubeapi.Custom, string]{
		Group:    r.api.Extensions,
		Resource: "customresourcedefinitions",
		Fields:   "metadata.name=" + definitionName,
		Example:  new(kubeapi.Custom),
		Trim:     (*kubeapi.Custom).GetName,
		Apply: func(c kubeapi.Change[string]) {
			if len(c.Put) > 0 {
				stop()
			}
		},
		Report: func(err error) {
			if err != nil {
				stop()
			}
		},
	}.Run(ctx, r.api)
}

// A policySet joins the two kinds of policy.
type policySet struct {
	reader *Reader
	to     *policy.Policies

	mu sync.Mutex
	// Each is nil until it has been listed.
	namespaced, cluster map[string]*entry
}

func (s *policySet) listed() bool { return s.namespaced != nil && s.cluster != nil }

// take applies a change to one of the two kinds.
func (s *policySet) take(held *map[string]*entry, c kubeapi.Change[*entry]) {
	s.mu.Lock()
	defer s.mu.Unlock()
	published := s.listed()
	if *held == nil {
		*held = map[string]*entry{}
	}
	change := publish.Change[policy.ID, *policy.Policy]{Put: map[policy.ID]*policy.Policy{}, Extent: publish.Complete}
	for key, e := range kubeapi.Differences(*held, c) {
		if e == nil {
			delete(*held, key)
			change.Deleted = append(change.Deleted, idOf(key))
			continue
		}
		if old := (*held)[key]; e.fault != "" && (old == nil || old.fault != e.fault || old.uid != e.uid) {
			s.reader.log.Warn("a network policy has a fault", "policy", key, "problem", e.fault)
			s.reader.api.Warn(e.reference(), "NotFullyUnderstood", e.fault)
		}
		(*held)[key], change.Put[e.policy.ID] = e, e.policy
	}
	switch {
	case published:
		s.to.Apply(change)
	case s.listed():
		for _, kind := range []map[string]*entry{s.namespaced, s.cluster} {
			for _, e := range kind {
				change.Put[e.policy.ID] = e.policy
			}
		}
		s.to.Replace(change.Put, publish.Complete)
	}
}
