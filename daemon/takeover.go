package daemon

import (
	"errors"
	"time"

	"twill/daemon/internal/routing"
	"twill/internal/linux/kernel"
	"twill/internal/netfilter/foreign"
	"twill/internal/node/statefile"
	"twill/internal/provision/takeover"
)

// rivalInterval is how soon the end of a kube-proxy that has the services is noticed.
const rivalInterval = 500 * time.Millisecond

// rivals is which of twill's predecessors run on the node.
type rivals struct{ flanneld, kubeProxy bool }

func findRivals() rivals {
	running := kernel.Running(takeover.Flanneld, takeover.KubeProxy)
	return rivals{running[takeover.Flanneld], running[takeover.KubeProxy]}
}

// inheritance is what worked before twill came, and stays so after the evidence has gone.
type inheritance struct {
	// Engine takes the path that kube-proxy's traffic took.
	Engine routing.EngineName `json:"engine,omitempty"`
	// NodePortLoopback says that kube-proxy served node ports on 127.0.0.1.
	NodePortLoopback bool `json:"nodePortLoopback,omitempty"`
	// Chained is the plugins that followed flannel's, which spoke CNIVersion.
	Chained    []string `json:"chained,omitempty"`
	CNIVersion string   `json:"cniVersion,omitempty"`
}

// checkPredecessors refuses a node that is not twill's to take.
func (s *session) checkPredecessors() error {
	if s.rivals = findRivals(); s.rivals.flanneld {
		return errors.New("flanneld runs on this node, so twill changes nothing; stop it, and twill takes over")
	}
	// Outside Kubernetes, a runtime may have any number of networks beside twill's.
	if statefile.Exists(s.config.Paths.Conflist()) || !s.config.Kubernetes.Enabled && (s.state.get().served() || !statefile.Exists(s.config.Paths.SubnetFile)) {
		return nil
	}
	return takeover.ActiveConf(s.config.Paths).Obstacle()
}

// inherit adopts flannel's pods, and returns the routing settings in view of what ran here before.
func (s *session) inherit() (routing.Settings, foreign.Findings, error) {
	settings := s.config.Routing
	found, err := foreign.Survey()
	if err != nil {
		return settings, found, err
	}
	adopted, err := takeover.AdoptPods(s.config.Paths)
	if s.health.set(partAdoption, err); adopted > 0 {
		s.config.Log.Info("flannel's pods adopted", "pods", adopted)
	}
	s.state.update(s.health, func(saved *savedState) {
		if conf := takeover.ActiveConf(s.config.Paths); conf.IsFlannel() && !statefile.Exists(s.config.Paths.Conflist()) {
			saved.Inherited.Chained, saved.Inherited.CNIVersion = conf.Chained(), conf.Version
		}
		if found.KubeProxy != "" && found.Engine == "" {
			saved.Inherited.Engine, saved.Inherited.NodePortLoopback = routing.Succeeding(found.KubeProxy)
		}
	})
	inherited := s.state.get().Inherited
	settings.Zone, settings.NodePortLoopback = s.zone, settings.NodePortLoopback || inherited.NodePortLoopback

	switch {
	case settings.Engine == routing.Off:
	case len(s.network.ServiceNetworks()) == 0 && !s.config.Kubernetes.Enabled:
		settings.Engine, settings.Why = routing.Off, "the network config has no ServiceNetwork"
	case s.rivals.kubeProxy && found.Engine == "":
		settings.Engine, settings.Why = routing.Off, "kube-proxy runs"
		s.health.set(partRivals, errors.New("kube-proxy runs on this node, so twill leaves the services to it; stop it and twill takes over, or pass --services off"))
	case s.rivals.kubeProxy:
		// Giving the services back now would break them until kube-proxy has loaded them all.
		s.health.set(partRivals, errors.New("kube-proxy has started on this node, where twill serves the services; stop it, or hand them back with --services off"))
	}
	return settings, found, nil
}
