package doctor

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"twill/internal/diagnose"
	"twill/internal/netfilter/foreign"
	"twill/internal/node/localapi"
	"twill/internal/policy/kube"
)

// checkDormant finds the policies of a Kubernetes cluster that nothing enforces.
func (e *exam) checkDormant(ctx context.Context) (found []*diagnose.Finding, _ error) {
	if !e.node.Kubernetes {
		return nil, nil
	}
	asking, cancel := context.WithTimeout(ctx, 4*e.patience)
	defer cancel()
	survey, err := localapi.Get[kube.Survey](asking, e.Paths.Socket(), localapi.PathPolicySurvey)
	if err != nil {
		return nil, err
	}
	if len(survey.Superseded) > 0 {
		found = append(found, diagnose.Found(diagnose.PolicySuperseded, "The cluster has policies of v1alpha1, which twill does not enforce").
			Mild().Seen("%s", someOf(survey.Superseded)).Fix("Write each as a ClusterNetworkPolicy of v1alpha2, and delete it"))
	}
	if survey.On && survey.Unlisted != "" {
		return found, fmt.Errorf("there may be policies of v1alpha1, since %s", survey.Unlisted)
	} else if survey.On {
		return found, nil
	}
	dormant := slices.Concat(survey.Namespaced, survey.Cluster)
	rules, _ := foreign.Survey() // checkRivals reports a failure.
	switch {
	case survey.Unlisted != "":
		err = fmt.Errorf("it is off, and twill cannot tell whether the cluster has policies that nothing enforces, since %s; "+
			"see `kubectl get networkpolicies -A`", survey.Unlisted)
	case rules.Policy != "" && len(dormant) > 0:
		err = fmt.Errorf("it is off, and left to the controller that has made %s on this node", rules.Policy)
	}
	if rules.Policy == foreign.KubeRouterChain {
		dormant = survey.Cluster // It knows only NetworkPolicy.
	} else if rules.Policy != "" {
		dormant = nil
	}
	if len(dormant) > 0 {
		found = append(found, diagnose.Found(diagnose.PolicyOff, "Network policy is off, so the cluster's policies deny nothing").
			Seen("These lie dormant: %s", someOf(dormant)).Seen("This node has no rules of a controller that is known to enforce them").
			Fix("Check that they allow what must pass. Then set networkPolicy=on in the chart, or remove the setting "+
				"network-policy if it is off, and apply the manifest", "kubectl apply -f manifests/twill-policy.yaml"))
	}
	return found, err
}

func someOf(names []string) string {
	const most = 10
	if len(names) > most {
		return fmt.Sprintf("%s, and %d more", strings.Join(names[:most], ", "), len(names)-most)
	}
	return strings.Join(names, ", ")
}
