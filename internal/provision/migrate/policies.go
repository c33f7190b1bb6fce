package migrate

import (
	"slices"
	"strings"
)

// checkPolicies names those that twill would enforce, and does not yet.
func (r *Report) checkPolicies(c *cluster) {
	if c.policies.Unlisted != "" {
		add(&r.Warnings, "There may be more network policies than this check shows, since %s.", c.policies.Unlisted)
	}
	if old := c.policies.Superseded; len(old) > 0 {
		add(&r.Warnings, "Twill never enforces these policies of v1alpha1: %s. Write each as a ClusterNetworkPolicy.", quoted(old))
	}
	if c.policies.On {
		return
	}
	r.DormantPolicies = append(r.DormantPolicies, slices.Concat(c.policies.Namespaced, c.policies.Cluster)...)
	r.policyWaits = len(r.DormantPolicies) > 0 || c.policies.Unlisted != ""
	const how = "apply manifests/twill-policy.yaml, or upgrade the chart with --set networkPolicy=on"
	switch {
	case len(r.DormantPolicies) > 0:
		add(&r.Warnings, "Twill enforces no network policy until you %s. Unless another controller enforces them today, "+
			"these policies then begin to count: %s.", how, strings.Join(r.DormantPolicies, ", "))
	case !r.Helm:
		add(&r.Warnings, "Twill enforces no network policy until you %s.", how)
	}
}
