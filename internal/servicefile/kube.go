package servicefile

import (
	"cmp"
	"fmt"
	"net/netip"
	"strings"

	"twill/svc"
)

// The labels that bear on routing.
const (
	labelHeadless    = "service.kubernetes.io/headless"
	labelServiceName = "kubernetes.io/service-name"
)

// defaultAffinitySeconds is Kubernetes' timeout for a client's affinity.
const defaultAffinitySeconds = 10800

type kubeObject struct {
	APIVersion ignored `json:"apiVersion"`
	Kind       ignored `json:"kind"`
	Metadata   struct {
		open
		Name      string            `json:"name"`
		Namespace string            `json:"namespace"`
		Labels    map[string]string `json:"labels"`
	} `json:"metadata"`
}

// namespace maps the default one to none, so that its services have plain names.
func (o *kubeObject) namespace() string {
	if o.Metadata.Namespace == "default" {
		return ""
	}
	return o.Metadata.Namespace
}

type kubeService struct {
	kubeObject
	Spec   kubeSpec `json:"spec"`
	Status struct {
		open
		LoadBalancer struct {
			Ingress []struct {
				open
				IP     netip.Addr `json:"ip"`
				IPMode string     `json:"ipMode"`
			} `json:"ingress"`
		} `json:"loadBalancer"`
	} `json:"status"`
}

type kubeSpec struct {
	Type           string   `json:"type"`
	ClusterIP      string   `json:"clusterIP"`
	ClusterIPs     []string `json:"clusterIPs"`
	IPFamilies     []string `json:"ipFamilies"`
	IPFamilyPolicy string   `json:"ipFamilyPolicy"`
	Ports          []struct {
		svc.Port
		// TargetPort may be a name. Either way, the slices have the number.
		TargetPort  string  `json:"targetPort"`
		AppProtocol ignored `json:"appProtocol"`
	} `json:"ports"`

	ExternalIPs       []netip.Addr   `json:"externalIPs"`
	SourceRanges      []netip.Prefix `json:"loadBalancerSourceRanges"`
	AllocateNodePorts *bool          `json:"allocateLoadBalancerNodePorts"`
	HealthCheckPort   uint16         `json:"healthCheckNodePort"`
	InternalPolicy    svc.Policy     `json:"internalTrafficPolicy"`
	ExternalPolicy    svc.Policy     `json:"externalTrafficPolicy"`
	Distribution      string         `json:"trafficDistribution"`
	PublishUnready    bool           `json:"publishNotReadyAddresses"`
	Affinity          string         `json:"sessionAffinity"`
	AffinityConfig    struct {
		ClientIP struct {
			TimeoutSeconds uint32 `json:"timeoutSeconds"`
		} `json:"clientIP"`
	} `json:"sessionAffinityConfig"`

	Selector svc.Selector `json:"selector"`

	ExternalName      ignored `json:"externalName"`
	LoadBalancerIP    ignored `json:"loadBalancerIP"`
	LoadBalancerClass ignored `json:"loadBalancerClass"`
}

// oneOf returns the spelling in allowed of a field's value. The first is the default.
func oneOf(p place, field, value string, allowed ...string) (string, error) {
	for _, word := range allowed {
		if value == "" || strings.EqualFold(word, value) {
			return word, nil
		}
	}
	return "", p.at(field).fault("%q is not one of %s", value, strings.Join(allowed, ", "))
}

func (s *Set) addKubeService(d *decoder, p place) error {
	k, err := decode[kubeService](d, p)
	if err != nil {
		return err
	}
	spec := &k.Spec
	for _, word := range []struct {
		field   string
		value   *string
		allowed []string
	}{
		{"type", &spec.Type, []string{"ClusterIP", "NodePort", "LoadBalancer", "ExternalName"}},
		{"sessionAffinity", &spec.Affinity, []string{"None", "ClientIP"}},
		{"ipFamilyPolicy", &spec.IPFamilyPolicy, []string{"SingleStack", "PreferDualStack", "RequireDualStack"}},
	} {
		if *word.value, err = oneOf(p, "spec."+word.field, *word.value, word.allowed...); err != nil {
			return err
		}
	}
	service := svc.Service{Name: k.Metadata.Name, Namespace: k.namespace()}
	if why := k.unrouted(); why != "" {
		if s.skipped == nil {
			s.skipped = map[svc.ID]bool{}
		}
		s.skipped[service.ID()] = true
		s.Notes = append(s.Notes, p.fault("service %q is skipped: %s", service.ID(), why).Error())
		return nil
	}
	draft, err := k.draft(p, service)
	if err != nil {
		return err
	}
	return s.append(draft, origin{place: p, rename: kubeField, publishUnready: spec.PublishUnready})
}

func (k *kubeService) unrouted() string {
	switch _, another := k.Metadata.Labels[svc.ProxyNameLabel]; {
	case another:
		return "its label gives it to another proxy"
	case k.Spec.Type == "ExternalName":
		return "an ExternalName has no address to route"
	case k.Spec.ClusterIP == "None" || len(k.Spec.ClusterIPs) > 0 && k.Spec.ClusterIPs[0] == "None":
		return "a headless service has no address to route"
	}
	return ""
}

func (k *kubeService) draft(p place, s svc.Service) (d svc.Draft, err error) {
	spec, balanced := &k.Spec, k.Spec.Type == "LoadBalancer"
	if s.ClusterIPs, err = spec.clusterIPs(p); err != nil {
		return d, err
	}
	s.Selector = spec.Selector
	for _, port := range spec.Ports {
		// Only a slice can say which number a pod has for a name.
		if port.Port.TargetPort = parseNumber(port.TargetPort); port.TargetPort != "" && port.Port.TargetPort == 0 {
			s.Selector = nil
		}
		s.Ports = append(s.Ports, port.Port)
	}
	for _, ingress := range k.Status.LoadBalancer.Ingress {
		if ingress.IP.IsValid() && !strings.EqualFold(ingress.IPMode, "Proxy") {
			s.LoadBalancerIPs = append(s.LoadBalancerIPs, ingress.IP)
		}
	}
	s.ExternalIPs, s.SourceRanges, s.HealthCheckNodePort = spec.ExternalIPs, spec.SourceRanges, spec.HealthCheckPort
	s.InternalPolicy, s.ExternalPolicy = spec.InternalPolicy, spec.ExternalPolicy
	if spec.Affinity == "ClientIP" {
		s.AffinitySeconds = cmp.Or(spec.AffinityConfig.ClientIP.TimeoutSeconds, defaultAffinitySeconds)
	}
	if spec.Distribution != "" {
		word, err := oneOf(p, "spec.trafficDistribution", spec.Distribution, "PreferSameZone", "PreferClose", "PreferSameNode")
		if s.Prefer = svc.SameZone; err != nil {
			return d, err
		} else if word == "PreferSameNode" {
			s.Prefer = svc.SameNode
		}
	}
	return svc.Draft{
		Service: s, SingleStack: spec.IPFamilyPolicy == "SingleStack",
		NodePorts:   spec.Type == "NodePort" || balanced && (spec.AllocateNodePorts == nil || *spec.AllocateNodePorts),
		HealthCheck: balanced && s.ExternalPolicy == svc.Local,
	}, nil
}

// clusterIPs returns the addresses given, and an unspecified one for each further family asked for.
func (spec *kubeSpec) clusterIPs(p place) (addrs []netip.Addr, err error) {
	texts := spec.ClusterIPs
	if len(texts) == 0 && spec.ClusterIP != "" {
		texts = []string{spec.ClusterIP}
	}
	for i, text := range texts {
		addr, err := netip.ParseAddr(text)
		if err != nil {
			return nil, p.at(kubeField(p, fmt.Sprintf("clusterIPs[%d]", i))).fault("%q is not an IP address", text)
		}
		addrs = append(addrs, addr)
	}
	unspecified := map[bool]netip.Addr{true: netip.IPv4Unspecified(), false: netip.IPv6Unspecified()}
	for i := len(addrs); i < len(spec.IPFamilies); i++ {
		family, err := oneOf(p, fmt.Sprintf("spec.ipFamilies[%d]", i), spec.IPFamilies[i], "IPv4", "IPv6")
		if err != nil {
			return nil, err
		}
		addrs = append(addrs, unspecified[family == "IPv4"])
	}
	if spec.IPFamilyPolicy == "RequireDualStack" && len(addrs) < 2 {
		if len(addrs) == 0 {
			addrs = append(addrs, unspecified[true])
		}
		addrs = append(addrs, unspecified[!addrs[0].Is4()])
	}
	return addrs, nil
}

// kubeField returns a Service's name for a field of the model.
func kubeField(document place, field string) string {
	name, rest := field, ""
	if i := strings.IndexAny(field, ".["); i >= 0 {
		name, rest = field[:i], field[i:]
	}
	switch name {
	case "name", "namespace":
		return "metadata." + name
	case "loadBalancerIPs":
		return "status.loadBalancer.ingress"
	case "sourceRanges":
		return "spec.loadBalancerSourceRanges" + rest
	case "affinitySeconds":
		return "spec.sessionAffinityConfig.clientIP.timeoutSeconds"
	case "endpoints":
		return ""
	case "clusterIPs":
		if !document.has("spec.clusterIPs") {
			return "spec.clusterIP"
		}
	}
	return "spec." + field
}
