package etcd

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"path"
	"strconv"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/validation"

	"twill/internal/node/pods"
	"twill/internal/node/statefile"
	"twill/internal/policy"
	"twill/svc"
)

// portLabel begins the key of a label that names one of the pod's ports.
const portLabel = "port."

var podFormat = statefile.Format[Pod]{Version: 1}

// A Pod is one as its node publishes it. Its labels say what namespace it is in, and what its ports are called.
type Pod struct {
	Name    string            `json:"name"`
	Addrs   []netip.Addr      `json:"addresses"`
	Labels  map[string]string `json:"labels,omitempty"`
	Created time.Time         `json:"created"`
}

// PodOf returns what is published of a record. Many runtimes give no labels, so a pod's name is one, as it is for a
// service's selector.
func PodOf(r pods.Record) Pod {
	labels := map[string]string{svc.NameKey: path.Base(r.Title())}
	maps.Copy(labels, r.Labels)
	name := strings.TrimPrefix(r.Title(), policy.NamespaceOf(labels)+"/")
	return Pod{Name: name, Addrs: r.Addrs, Labels: labels, Created: r.Created.UTC()}
}

// Model returns the pod as policy knows it. The error names the labels that were meant to name a port or a
// namespace, and do not.
func (p Pod) Model() (*policy.Pod, error) {
	model := &policy.Pod{
		ID:      policy.ID{Namespace: policy.NamespaceOf(p.Labels), Name: p.Name},
		Labels:  policy.LabelsOf(p.Labels),
		Addrs:   p.Addrs,
		Created: p.Created,
	}
	var errs []error
	if len(validation.IsDNS1123Label(model.Namespace)) > 0 {
		errs = append(errs, fmt.Errorf("no NetworkPolicy can isolate pod %q, since %q cannot be a namespace's name; "+
			"give its label %q a value of small letters, digits and hyphens", p.Name, model.Namespace, policy.NamespaceLabel))
	}
	for _, label := range model.Labels {
		name, namesPort := strings.CutPrefix(label.Key, portLabel)
		if !namesPort {
			continue
		}
		if port, ok := parsePort(name, label.Value); ok {
			model.Ports = append(model.Ports, port)
		} else {
			errs = append(errs, fmt.Errorf("the label %q of pod %q names no port; give it a value such as 80 or 53.udp",
				label.Key, p.Name))
		}
	}
	return model, errors.Join(errs...)
}

func parsePort(name, value string) (policy.NamedPort, bool) {
	digits, protocol, hasProtocol := strings.Cut(value, ".")
	number, err := strconv.ParseUint(digits, 10, 16)
	port := policy.NamedPort{Name: name, Protocol: svc.TCP, Number: uint16(number)}
	if err == nil && hasProtocol {
		err = port.Protocol.UnmarshalText([]byte(protocol))
	}
	return port, err == nil && number > 0 && name != ""
}
