package kubeapi

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
)

// UpReason is the reason that twill gives in a Node's NetworkUnavailable condition.
const UpReason = "TwillIsUp"

// RemoveConditionPatch takes that condition off a Node's status. To set it to True would taint the Node for as long
// as no other network cleared it, and some never do.
const RemoveConditionPatch = `{"status":{"conditions":[{"type":"NetworkUnavailable","$patch":"delete"}]}}`

// SaysTwillIsUp reports whether a Node's condition shows twill at work.
func SaysTwillIsUp(n *corev1.Node) bool {
	return slices.ContainsFunc(n.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeNetworkUnavailable && c.Status == corev1.ConditionFalse && c.Reason == UpReason
	})
}

// RemoveCondition takes twill's condition off a Node, and leaves one that another network has set.
func (c *Client) RemoveCondition(ctx context.Context, name string) error {
	var n corev1.Node
	err := c.Do(ctx, c.Core.Get().Resource("nodes").Name(name).SubResource("status"), &n)
	if apierrors.IsNotFound(err) {
		return nil
	}
	if err != nil || !SaysTwillIsUp(&n) {
		return err
	}
	patch := c.Core.Patch(types.StrategicMergePatchType).Resource("nodes").Name(name).SubResource("status")
	return c.Do(ctx, patch.Body([]byte(RemoveConditionPatch)), nil)
}
