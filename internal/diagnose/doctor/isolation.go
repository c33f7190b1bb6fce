package doctor

import (
	"context"
	"time"

	"twill/internal/diagnose"
	"twill/internal/netfilter/isolation"
	"twill/internal/node/layout"
	"twill/internal/node/statefile"
	"twill/subnet"
)

// checkIsolation finds the tables without which traffic passes that should not. No trace stops at such a fault. A
// running daemon may be about to write them, so what is found then must be found again.
func (e *exam) checkIsolation(context.Context) ([]*diagnose.Finding, error) {
	found, err := e.missingTables()
	if len(found) == 0 || !e.node.Running {
		return found, err
	}
	time.Sleep(e.patience)
	return e.missingTables()
}

func (e *exam) missingTables() (found []*diagnose.Finding, _ error) {
	for _, table := range []struct {
		name, summary, effect string
		wanted                bool
	}{
		{layout.PolicyTable, "The rules of network policy are missing", "Every pod of this node is open", e.hasPolicies()},
		{layout.GuardTable, "The rules against forged addresses are missing", "The pods of this node can forge their addresses", e.hasPolicies()},
		{layout.AccessTable, "The rules for pod access are missing", "Outside hosts can reach pod and cluster IPs through this node",
			e.node.Network.PodAccess == subnet.ClusterAccess},
	} {
		if !table.wanted {
			continue
		}
		has, err := isolation.HasTable(table.name)
		if err != nil {
			return found, err
		}
		if !has {
			f := diagnose.Found(diagnose.WrongRules, "%s", table.summary).Seen("`nft list tables` has no %s", table.name).Seen("%s", table.effect)
			found = append(found, e.node.Restore(f))
		}
	}
	return found, nil
}

// hasPolicies reports whether the node should enforce some. The saved file tells of those that the daemon cannot.
func (e *exam) hasPolicies() bool {
	switch {
	case e.node.Engine == "userspace", e.status != nil && e.status.Policy == nil:
		return false
	case e.status != nil && e.status.Policy.Count > 0:
		return true
	default:
		return !e.node.Kubernetes && statefile.Exists(e.Paths.SavedPolicies())
	}
}
