package kubernetes

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"os"
	"strings"
	"sync"
	"testing"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/internal/node/podrun"
	"twill/manifests"
	"twill/svc"
)

// An isolated is two nodes that enforce policy. The test does the work of their kubelets.
type isolated struct{ *labtest.Bed }

func newIsolated(t *testing.T, engine string) isolated {
	labtest.NeedEngine(t, engine)
	t.Parallel()
	b := labtest.EmptyKube(t, labtest.On(engine, lab.Dual, "--network-policy", "on"))
	b.Kube.Grant(t, manifests.Policy)
	labtest.Check(t, errors.Join(b.Machine(t).Start(), b.Machine(t).Start()))
	labtest.Check(t, b.AwaitMesh(labtest.Context(t)))
	return isolated{b}
}

func kernelEngines(t *testing.T, test func(*testing.T, isolated)) {
	t.Parallel()
	for _, engine := range []string{"nftables", "ipvs"} {
		t.Run(engine, func(t *testing.T) { test(t, newIsolated(t, engine)) })
	}
}

// namespace makes or relabels one.
func (c isolated) namespace(t *testing.T, name, labels string) {
	t.Helper()
	c.Kube.Apply(t, fmt.Sprintf(`{apiVersion: v1, kind: Namespace, metadata: {name: %s, labels: {%s}}}`, name, labels))
	c.Kube.Apply(t, fmt.Sprintf(`{apiVersion: v1, kind: ServiceAccount, metadata: {name: default, namespace: %s}}`, name))
}

func networkPolicy(namespace, spec string) string {
	return fmt.Sprintf(`{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: rules, namespace: %s}, spec: {%s}}`, namespace, spec)
}

// The specs that most tests need.
const (
	denyAll       = `podSelector: {}, policyTypes: [Ingress, Egress]`
	admitsFriends = `podSelector: {matchLabels: {role: server}}, ingress: [{from: [{podSelector: {matchLabels: {role: friend}}}]}]`
)

// A kubePod is a Pod in the API and, once it is started, on its node.
type kubePod struct {
	*lab.Pod
	node *lab.Node
	spec podrun.Spec
	path string
}

// declare stores a Pod whose name is like shop/web, and starts nothing. more is further fields of its spec.
func (c isolated) declare(t *testing.T, node int, name, role, more string) *kubePod {
	t.Helper()
	p := &kubePod{node: c.Nodes[node]}
	p.spec.Namespace, p.spec.Name, _ = strings.Cut(name, "/")
	p.path = c.Kube.Apply(t, fmt.Sprintf(`{apiVersion: v1, kind: Pod, metadata: {name: %s, namespace: %s, labels: {role: %s}},
  spec: {nodeName: %s, containers: [{name: main, image: none}], %s}}`, p.spec.Name, p.spec.Namespace, role, p.node.Name, more))
	var stored struct{ Metadata struct{ UID string } }
	text, err := c.Kube.Do(http.MethodGet, p.path, "")
	labtest.Check(t, errors.Join(err, json.Unmarshal([]byte(text), &stored)))
	p.spec.UID = stored.Metadata.UID
	return p
}

// start runs a pod that answers on EchoPort, and reports its addresses.
func (c isolated) start(t *testing.T, p *kubePod, addrs ...netip.Addr) *kubePod {
	t.Helper()
	p.spec.Addrs = addrs
	p.Pod = labtest.PodOf(t, p.node, p.spec)
	c.report(t, p, "Running", p.Addrs)
	return p
}

func (c isolated) run(t *testing.T, node int, name, role string, addrs ...netip.Addr) *kubePod {
	t.Helper()
	return c.start(t, c.declare(t, node, name, role, ""), addrs...)
}

func (c isolated) report(t *testing.T, p *kubePod, phase string, addrs []netip.Addr) {
	t.Helper()
	const status = `{"status":{"phase":%q,"podIP":%q,"podIPs":[{"ip":%[2]q},{"ip":%q}]}}`
	_, err := c.Kube.Do(http.MethodPatch, p.path+"/status", fmt.Sprintf(status, phase, addrs[0], addrs[1]))
	labtest.Check(t, err)
}

// shows waits until every node shows a policy with some texts.
func (c isolated) shows(t *testing.T, policy string, texts ...string) {
	t.Helper()
	for _, n := range c.Nodes {
		labtest.Eventually(t, func() error {
			out, err := n.Twill("policy", "show", policy)
			for _, text := range texts {
				if err == nil && !strings.Contains(out, text) {
					err = fmt.Errorf("want %q in:\n%s", text, out)
				}
			}
			return err
		})
	}
}

// echoes returns the paths to each address of a server, by TCP and UDP.
func echoes(from, to *lab.Host) (paths []path) {
	for _, addr := range to.Addrs {
		paths = append(paths, path{from, lab.At(svc.TCP, addr, labtest.EchoPort)}, path{from, lab.At(svc.UDP, addr, labtest.EchoPort)})
	}
	return paths
}

// try makes a request that must be answered, or else must meet silence.
func (p path) try(allowed bool) error {
	if allowed {
		_, err := p.from.Ask(p.to, 10*labtest.Glance())
		return p.blame(err)
	}
	switch _, err := p.from.Ask(p.to, labtest.Glance()); {
	case err == nil:
		return p.blame(errors.New("it passes, and must not"))
	case !os.IsTimeout(err) && !errors.Is(err, os.ErrDeadlineExceeded):
		return p.blame(err)
	}
	return nil
}

func tryAll(allowed bool, paths []path) error {
	errs := make([]error, len(paths))
	var wg sync.WaitGroup
	for i, p := range paths {
		wg.Go(func() { errs[i] = p.try(allowed) })
	}
	wg.Wait()
	return errors.Join(errs...)
}

func awaitAllowed(t *testing.T, paths []path) {
	t.Helper()
	labtest.Eventually(t, func() error { return tryAll(true, paths) })
}

func awaitDenied(t *testing.T, paths []path) {
	t.Helper()
	labtest.Eventually(t, func() error { return tryAll(false, paths) })
}

// definition defines a kind of the policy group, whose objects may have any fields.
func definition(kind, version string) string {
	return fmt.Sprintf(`{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition,
  metadata: {name: %[1]s.policy.networking.k8s.io, annotations: {api-approved.kubernetes.io: "unapproved, for a test"}},
  spec: {group: policy.networking.k8s.io, scope: Cluster, names: {kind: %[2]s, plural: %[1]s}, versions: [{name: %[3]s,
    served: true, storage: true, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}]}}`,
		plural(kind), kind, version)
}

func plural(kind string) string { return strings.TrimSuffix(strings.ToLower(kind), "y") + "ies" }

// define returns the definition's path once its kind is served.
func define(t *testing.T, k *labtest.Kube, kind, version string) string {
	t.Helper()
	at := k.Apply(t, definition(kind, version))
	k.Shows(t, "/apis/policy.networking.k8s.io/"+version+"/"+plural(kind), "items")
	return at
}
