package daemon

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"

	"twill/daemon/internal/routing"
	"twill/internal/diagnose"
	"twill/internal/netfilter/firewall"
	"twill/internal/node/layout"
	"twill/internal/node/localapi"
	"twill/internal/node/statefile"
)

// The setup is in the run folder, which a reboot empties as it does the kernel.
var setupFormat = statefile.Format[diagnose.Setup]{Version: 1}

func setupPath(p layout.Paths) string { return filepath.Join(p.RunDir, "setup.json") }

func (s *session) describeSetup(rules firewall.Config, settings routing.Settings) diagnose.Setup {
	return diagnose.Setup{
		Name: s.config.NodeName, Kubernetes: s.config.Kubernetes.Enabled, Network: s.network, Lease: s.lease, Underlay: s.underlay,
		Engine: string(s.router.Engine()), Firewall: rules, Paths: s.config.Paths,
		Zone: settings.Zone, NodePortRanges: settings.NodePortRanges, NodePortLoopback: settings.NodePortLoopback,
	}
}

func (s *session) describe(ctx context.Context, q diagnose.Query) (*diagnose.Node, error) {
	routes, err := s.router.Describe(ctx, q)
	return &diagnose.Node{Setup: s.setup, Running: true, Peers: s.peers.sorted(), Routing: routes}, err
}

// Describe returns what a node's kernel should hold: as its daemon says or, without one, as the last
// one left it.
func Describe(ctx context.Context, p layout.Paths, q diagnose.Query) (*diagnose.Node, error) {
	node, silence := localapi.Get[*diagnose.Node](ctx, p.Socket(), localapi.PathIntent+"?"+q.Encode())
	if silence == nil {
		node.Paths.RunDir = p.RunDir
		return node, nil
	}
	setup, err := setupFormat.Load(setupPath(p))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%w, and none has set this node up since the machine started; see `twill doctor`", silence)
	} else if err != nil {
		return nil, silence
	}
	saved := peekState(setup.Paths).Peers
	routes, err := routing.Recall(setup, q)
	if errors.Is(silence, localapi.ErrNoDaemon) {
		silence = nil
	}
	return &diagnose.Node{Setup: setup, Silence: silence, Peers: saved, Routing: routes}, err
}
