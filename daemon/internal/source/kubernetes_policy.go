package source

import (
	"context"
	"errors"

	"twill/internal/policy"
)

var errNoKubernetesPolicy = errors.New("twill does not read network policy from Kubernetes")

// WatchPolicies implements PolicyWatcher.
func (*Kubernetes) WatchPolicies(ctx context.Context, _ *policy.Policies, report func(error)) {
	report(errNoKubernetesPolicy)
	<-ctx.Done()
}

// WatchInventory implements PolicyWatcher.
func (*Kubernetes) WatchInventory(ctx context.Context, _ *policy.Inventory, report func(error)) {
	report(errNoKubernetesPolicy)
	<-ctx.Done()
}
