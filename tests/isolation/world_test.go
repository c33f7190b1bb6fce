package isolation

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/internal/node/podrun"
	"twill/internal/policy"
	"twill/internal/policy/etcd"
	"twill/svc"
)

// kernelEngines runs a test on each engine that policy works with. On an emulated machine it is left to the full matrix.
func kernelEngines(t *testing.T, test func(t *testing.T, engine string)) {
	labtest.Costly(t)
	kernelEnginesAlways(t, test)
}

func kernelEnginesAlways(t *testing.T, test func(t *testing.T, engine string)) {
	parallel(t)
	for _, engine := range []string{"nftables", "ipvs"} {
		t.Run(engine, func(t *testing.T) {
			labtest.NeedEngine(t, engine)
			test(t, engine)
		})
	}
}

// parallel is not for an emulated machine, where a second cluster would starve the first one's connections to the store.
func parallel(t *testing.T) {
	if labtest.Slowdown() == 1 {
		t.Parallel()
	}
}

// A world is two nodes with some pods, each of which has a service of its own.
type world struct {
	*labtest.Bed
	pods     map[string]*lab.Pod
	services map[string]svc.Service
}

// A service's port is its pod's and servicePortOffset.
const servicePortOffset = 8000

func newWorld(t *testing.T, o lab.Options) *world {
	return &world{Bed: labtest.New(t, 2, o), pods: map[string]*lab.Pod{}, services: map[string]svc.Service{}}
}

// spec describes a pod whose name is like x/a, with the label pod=a.
func spec(name string, labels ...string) podrun.Spec {
	namespace, letter, _ := strings.Cut(name, "/")
	s := podrun.Spec{Name: namespace + "-" + letter, Labels: map[string]string{policy.NamespaceLabel: namespace, "pod": letter}}
	for _, label := range labels {
		key, value, _ := strings.Cut(label, "=")
		s.Labels[key] = value
	}
	return s
}

// addPod adds one that answers on port 80, to the node with an index.
func (w *world) addPod(t *testing.T, node int, name string, labels ...string) *lab.Pod {
	p := labtest.PodOf(t, w.Nodes[node], spec(name, labels...))
	labtest.Serve(t, p.Host, 80)
	w.pods[name] = p
	return p
}

// expose gives a pod its service. The caller must settle.
func (w *world) expose(t *testing.T, name string, protocols []svc.Protocol, ports ...uint16) svc.Service {
	s := svc.Service{Name: w.pods[name].Name, Endpoints: labtest.Endpoints(w.pods[name].Host)}
	for _, protocol := range protocols {
		for _, port := range ports {
			s.Ports = append(s.Ports, svc.Port{Name: fmt.Sprintf("%s-%d", protocol, port), Protocol: protocol, Port: servicePortOffset + port, TargetPort: port})
		}
	}
	w.services[name] = w.Put(t, s)
	return w.services[name]
}

// apply writes some documents with `twill apply`.
func (w *world) apply(t *testing.T, documents ...string) {
	t.Helper()
	file := filepath.Join(t.TempDir(), "policy.yaml")
	labtest.Check(t, os.WriteFile(file, []byte(strings.Join(documents, "\n---\n")), 0o600))
	labtest.Twill(t, w.Nodes[0], "apply", "-f", file)
}

// only makes some documents the only policies.
func (w *world) only(t *testing.T, documents ...string) {
	t.Helper()
	if len(documents) > 0 {
		w.apply(t, documents...)
	}
	store := etcd.New(w.Store)
	stored, err := store.Policies(labtest.Context(t))
	labtest.Check(t, err)
	others := slices.DeleteFunc(slices.Collect(maps.Keys(stored.Put)), func(id policy.ID) bool {
		return slices.ContainsFunc(documents, func(d string) bool { return strings.Contains(d, "{name: "+id.Name+",") })
	})
	labtest.Check(t, store.Delete(labtest.Context(t), others...))
}

// np returns a NetworkPolicy in x that picks x/a, unless its spec has a selector.
func np(name, spec string) string { return npIn("x", name, spec) }

func npIn(namespace, name, spec string) string {
	if !strings.HasPrefix(spec, "podSelector") {
		spec = "podSelector: " + podA + ", " + spec
	}
	return fmt.Sprintf("apiVersion: networking.k8s.io/v1\nkind: NetworkPolicy\nmetadata: {name: %s, namespace: %s}\nspec: {%s}", name, namespace, spec)
}

// cnp returns a ClusterNetworkPolicy whose subject is x/a.
func cnp(name, tier string, priority int, rules string) string {
	return fmt.Sprintf("apiVersion: policy.networking.k8s.io/v1alpha2\nkind: ClusterNetworkPolicy\nmetadata: {name: %s, labels: {}}\n"+
		"spec: {tier: %s, priority: %d, subject: {pods: {namespaceSelector: %s, podSelector: %s}}, %s}", name, tier, priority, nsX, podA, rules)
}

func namespace(name, labels string) string {
	return fmt.Sprintf("apiVersion: v1\nkind: Namespace\nmetadata: {name: %s, labels: {%s}}", name, labels)
}

// Selectors, and a spec.
const (
	podA, podB, podC = "{matchLabels: {pod: a}}", "{matchLabels: {pod: b}}", "{matchLabels: {pod: c}}"
	nsX, nsY         = "{matchLabels: {kubernetes.io/metadata.name: x}}", `{matchLabels: {ns: "y"}}`
	noIngress        = "policyTypes: [Ingress]"
	denyAll          = "podSelector: {}, policyTypes: [Ingress, Egress]"
)

// An attempt is one try at a connection, and what must come of it.
type attempt struct {
	name    string
	try     func(patience time.Duration) error
	allowed bool
}

func asking(from *lab.Host, to svc.Frontend, allowed bool) attempt {
	return attempt{fmt.Sprint(from.Name, " to ", to), func(patience time.Duration) error {
		_, err := from.Ask(to, patience)
		return err
	}, allowed}
}

// reaching returns an attempt for TCP and UDP at port 80 of each of a pod's addresses.
func reaching(from *lab.Host, to *lab.Pod, allowed bool) (all []attempt) {
	for _, addr := range to.Addrs {
		all = append(all, asking(from, lab.At(svc.TCP, addr, 80), allowed), asking(from, lab.At(svc.UDP, addr, 80), allowed))
	}
	return all
}

// await waits until one volley of some attempts ends as they must.
func await(t *testing.T, attempts ...[]attempt) {
	t.Helper()
	labtest.Eventually(t, func() error { return volley(slices.Concat(attempts...)) })
}

// volley makes all attempts at once. A denial must be silent.
func volley(attempts []attempt) error {
	errs := make([]error, len(attempts))
	var wg sync.WaitGroup
	for i, a := range attempts {
		wg.Go(func() {
			if a.allowed {
				if err := a.try(8 * labtest.Glance()); err != nil {
					errs[i] = fmt.Errorf("%s must pass: %w", a.name, err)
				}
			} else if err := a.try(labtest.Glance()); err == nil {
				errs[i] = fmt.Errorf("%s must not pass", a.name)
			} else if !isTimeout(err) {
				errs[i] = fmt.Errorf("%s must hear nothing: %w", a.name, err)
			}
		})
	}
	wg.Wait()
	return errors.Join(errs...)
}

func isTimeout(err error) bool {
	timeout, ok := errors.AsType[net.Error](err)
	return ok && timeout.Timeout() || errors.Is(err, syscall.EINPROGRESS)
}

var pings atomic.Int32

func ping(from *lab.Host, to netip.Addr, patience time.Duration) error {
	network, request, reply := "ip4:icmp", icmp.Type(ipv4.ICMPTypeEcho), icmp.Type(ipv4.ICMPTypeEchoReply)
	if to.Is6() {
		network, request, reply = "ip6:ipv6-icmp", ipv6.ICMPTypeEchoRequest, ipv6.ICMPTypeEchoReply
	}
	var conn net.PacketConn
	if err := from.Do(func() (err error) { conn, err = net.ListenPacket(network, ""); return err }); err != nil {
		return err
	}
	defer conn.Close()
	id := int(uint16(pings.Add(1)))
	message, _ := (&icmp.Message{Type: request, Body: &icmp.Echo{ID: id}}).Marshal(nil)
	_, err := conn.WriteTo(message, &net.IPAddr{IP: to.AsSlice()})
	_ = conn.SetDeadline(time.Now().Add(patience))
	for buffer := make([]byte, 1500); err == nil; {
		var n int
		if n, _, err = conn.ReadFrom(buffer); err != nil {
			break
		}
		if m, _ := icmp.ParseMessage(reply.Protocol(), buffer[:n]); m != nil && m.Type == reply && m.Body.(*icmp.Echo).ID == id {
			return nil
		}
	}
	return err
}
