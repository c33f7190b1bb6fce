package daemon

import (
	"twill/internal/fastpath"
	"twill/internal/node/layout"
)

// openFastPath returns what keeps the fast path on the node's links, and what ends it. A node that cannot
// have it uses the ordinary path, and that is no problem.
func (s *session) openFastPath() (keep func() error, end func()) {
	keep, end = func() error { return nil }, func() {}
	if !s.network.Backend.FastPath {
		return keep, end
	}
	path, err := fastpath.Open()
	if err != nil {
		s.config.Log.Warn("the fast path is off", "error", err)
		s.fastPath.Store(new("off, since " + err.Error()))
		return keep, end
	}
	s.fastPath.Store(new("on"))
	return func() error { return path.Keep(layout.Tunnels(s.network), s.transport.MTU()) }, path.Close
}
