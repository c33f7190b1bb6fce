package engines

import (
	"testing"

	"twill/internal/lab/svctest"
	"twill/svc"
)

// The drawn services are too small to have their slots remembered, or to share a map with other counts.
func TestChangesToALargeServiceLeaveNothingForARestart(t *testing.T) {
	s := svctest.Numbered(0, 128)
	s.Ports = []svc.Port{{Port: 80, NodePort: 30080}, {Port: 81, NodePort: 30081}}
	table := tableOf(s)
	inNode(t, "nftables", func(n *node) {
		must(t, n.restart(table))
		for _, edit := range append(svctest.Edits(0), svctest.Edits(1)[2]) {
			s.Endpoints = edit.Apply(s.Endpoints)
			table.Set(s.ID(), s.Created, s.Routes(svctest.Node()))
			must(t, n.engine.Update(table.Changes()))
		}
		must(t, n.checkRestartWritesNothing(table))
	})
}
