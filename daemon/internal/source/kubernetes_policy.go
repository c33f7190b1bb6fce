package source

import (
	"context"

	"twill/internal/policy"
)

// WatchPolicies implements PolicyWatcher.
func (k *Kubernetes) WatchPolicies(ctx context.Context, to *policy.Policies, report func(error)) {
	k.policies.WatchPolicies(ctx, to, report)
}

// WatchInventory implements PolicyWatcher.
func (k *Kubernetes) WatchInventory(ctx context.Context, to *policy.Inventory, report func(error)) {
	k.policies.WatchInventory(ctx, to, report)
}
