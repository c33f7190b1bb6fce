package kube

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"twill/internal/control/kubeapi"
	"twill/internal/lab/kubetest"
	"twill/internal/policy"
	"twill/internal/reconcile/publish"
)

// A cluster is a server in memory, and what a reader makes of it.
type cluster struct {
	*kubetest.Server
	t         *testing.T
	reader    *Reader
	policies  policy.Policies
	inventory policy.Inventory

	mu    sync.Mutex
	stale error
}

func inCluster(t *testing.T, test func(*testing.T, *cluster)) {
	synctest.Test(t, func(t *testing.T) {
		c := &cluster{Server: kubetest.New(t), t: t}
		c.reader = New(c.Client, slog.New(slog.DiscardHandler))
		go c.Client.SendEvents(t.Context())
		test(t, c)
	})
}

func (c *cluster) report(err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.stale = err
}

func (c *cluster) problem() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return fmt.Sprint(c.stale)
}

func settle() {
	time.Sleep(10 * time.Second)
	synctest.Wait()
}

func (c *cluster) wantPolicies(extent publish.Extent, want string) {
	c.t.Helper()
	settle()
	got := fmt.Sprint(slices.SortedFunc(maps.Keys(c.policies.All()), policy.ID.Compare))
	if got != want || c.policies.Extent() != extent {
		c.t.Fatalf("the policies are %s of the extent %d, want %s of %d; the problem is %s", got, c.policies.Extent(), want, extent, c.problem())
	}
}

func object[T any](text string) *T {
	o := new(T)
	if err := yaml.Unmarshal([]byte(text), o); err != nil {
		panic(err)
	}
	return o
}

func denyAll(name string) *networkingv1.NetworkPolicy {
	return &networkingv1.NetworkPolicy{ObjectMeta: metav1.ObjectMeta{Namespace: "x", Name: name}}
}

func namespace(name string) *corev1.Namespace {
	return &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name}}
}

func definition() *kubeapi.Custom {
	return object[kubeapi.Custom](`{kind: CustomResourceDefinition, metadata: {name: ` + definitionName + `}}`)
}

func admin(fields string) *kubeapi.Custom {
	return object[kubeapi.Custom](`{kind: ClusterNetworkPolicy, metadata: {name: admin}, spec: {tier: Admin, subject: {namespaces: {}}, ` + fields + `}}`)
}

func TestTheDefinitionComesAndGoes(t *testing.T) {
	inCluster(t, func(t *testing.T, c *cluster) {
		c.Put(denyAll("a"))
		go c.reader.WatchPolicies(t.Context(), &c.policies, c.report)
		c.wantPolicies(publish.Complete, "[x/a]")
		asked := c.Count("miss " + clusterPolicies)
		time.Sleep(time.Hour)
		if more := c.Count("miss "+clusterPolicies) - asked; more > 0 || c.problem() != "<nil>" {
			t.Errorf("without the definition, it asked %d times more, and has the problem %s", more, c.problem())
		}
		// The second time, it may not watch the definition.
		for range 2 {
			c.Put(definition())
			c.Put(admin("priority: 1"))
			c.wantPolicies(publish.Complete, "[admin x/a]")
			c.Forbid("customresourcedefinitions")
			c.Delete(definition())
			c.wantPolicies(publish.Complete, "[x/a]")
		}
		c.Delete(denyAll("a"))
		c.wantPolicies(publish.Complete, "[]")
	})
}

func TestOneKindAloneIsNotPublished(t *testing.T) {
	for _, resource := range []string{networkPolicies, clusterPolicies} {
		inCluster(t, func(t *testing.T, c *cluster) {
			c.Put(definition())
			c.Put(admin("priority: 1"))
			c.Put(denyAll("a"))
			c.Forbid(resource)
			go c.reader.WatchPolicies(t.Context(), &c.policies, c.report)
			c.wantPolicies(publish.Unknown, "[]")
			if !strings.Contains(c.problem(), "; apply manifests/twill-policy.yaml") {
				t.Errorf("without %s the problem is %s", resource, c.problem())
			}
			c.Forbid()
			c.wantPolicies(publish.Complete, "[admin x/a]")
			if c.problem() != "<nil>" {
				t.Errorf("the problem stays: %s", c.problem())
			}
		})
	}
}

func TestAnOutageOrARefusalErasesNoPolicy(t *testing.T) {
	inCluster(t, func(t *testing.T, c *cluster) {
		c.Put(definition())
		c.Put(admin("priority: 1"))
		c.Put(denyAll("a"))
		ctx, stop := context.WithCancel(t.Context())
		go c.reader.WatchPolicies(ctx, &c.policies, c.report)
		c.wantPolicies(publish.Complete, "[admin x/a]")
		c.SetAway(true)
		c.wantPolicies(publish.Complete, "[admin x/a]")
		c.Delete(denyAll("a"))
		c.Put(denyAll("b"))
		c.Expire()
		c.Forbid(networkPolicies, clusterPolicies)
		c.SetAway(false)
		c.wantPolicies(publish.Complete, "[admin x/a]")
		c.Forbid()
		c.wantPolicies(publish.Complete, "[admin x/b]")
		stop()
		c.wantPolicies(publish.Complete, "[admin x/b]")
	})
}

func TestAFaultIsOneEvent(t *testing.T) {
	inCluster(t, func(t *testing.T, c *cluster) {
		const byName = `egress: [{action: Accept, to: [{domainNames: [example.org]}]}]`
		c.Put(definition())
		c.Put(denyAll("sound"))
		c.Put(admin("priority: 1, " + byName))
		go c.reader.WatchPolicies(t.Context(), &c.policies, c.report)
		settle()
		c.SetAway(true)
		c.Put(admin("priority: 2, " + byName))
		c.Expire()
		settle()
		c.SetAway(false)
		settle()
		if p, _ := c.policies.Get(policy.ID{Name: "admin"}); c.Count("create events") != 1 || p.Priority != 2 {
			t.Errorf("%d Events for %+v, want 1", c.Count("create events"), p)
		}
	})
}

func TestWhatANewerDefinitionAddsFailsClosed(t *testing.T) {
	const (
		all   = "from: [{namespaces: {}}]"
		sound = "{action: Accept, " + all + "}"
	)
	// Each rule that is left is its index, its action and the number of its peers, where 0 is everyone.
	for fields, want := range map[string]struct{ rules, fault string }{
		"ingress: [" + sound + "]": {"0 Accept 1;", ""},
		"ingress: [{action: Accept, from: [{accounts: {}}]}, " + sound + "]":                    {"1 Accept 1;", "spec.ingress[0].from[0].accounts"},
		"ingress: [{action: Pass, from: [{namespaces: {}}, {accounts: {}}]}]":                   {"0 Deny 0;", "spec.ingress[0].from[1].accounts"},
		"ingress: [{action: Deny, from: [{}]}]":                                                 {"0 Deny 0;", "spec.ingress[0].from[0]"},
		"ingress: [" + sound + ", {action: Accept, ports: [80], " + all + "}]":                  {"0 Accept 1;", "spec.ingress[1].ports"},
		"ingress: [{action: Pass, hours: [9], " + all + "}]":                                    {"0 Deny 1;", "hours"},
		"onlyIf: x, ingress: [" + sound + ", {action: Deny, " + all + "}]":                      {"1 Deny 1;", "spec.onlyIf"},
		"ingress: [{action: Accept, protocols: tcp, " + all + "}, {action: Deny, " + all + "}]": {"1 Deny 1;", "cannot read"},
	} {
		e, rules := clusterEntry(admin(fields)), ""
		for _, r := range e.policy.Rules[policy.Ingress] {
			rules += fmt.Sprintf("%d %s %d;", r.Index, r.Action, len(r.Peers))
		}
		if rules != want.rules || !strings.Contains(e.fault, want.fault) || (e.fault == "") != (want.fault == "") {
			t.Errorf("%s gives %q with the fault %q, want %q", fields, rules, e.fault, want)
		}
	}
}

func FuzzClusterEntry(f *testing.F) {
	f.Add([]byte(admin("egress: [{action: Pass, to: [{networks: [10.0.0.0/8], x: 1}], protocols: [{tcp: {}}]}]").Spec))
	f.Fuzz(func(t *testing.T, spec []byte) {
		o := &kubeapi.Custom{ObjectMeta: metav1.ObjectMeta{Name: "a"}, Spec: spec}
		if e := clusterEntry(o); e.policy.Name != "a" || e.fault != clusterEntry(o).fault {
			t.Errorf("%q gives %+v, or another fault each time", spec, e)
		}
	})
}

func TestWhatIsKeptOfAPod(t *testing.T) {
	const running = "podIPs: [{ip: 10.0.0.1}, {ip: 'fd00::1'}]"
	inCluster(t, func(t *testing.T, c *cluster) {
		c.Put(namespace("x"))
		go c.reader.WatchInventory(t.Context(), &c.inventory, c.report)
		for _, step := range []struct{ metadata, rest, want string }{
			{"labels: {a: b}", "", "1 [{a b}] [] []"},
			{"", "status: {phase: Running, " + running + "}", "1 [] [10.0.0.1 fd00::1] []"},
			{"deletionTimestamp: '2020-01-01T00:00:00Z'", "status: {" + running + "}", "1 [] [10.0.0.1 fd00::1] []"},
			{"", "status: {phase: Succeeded, " + running + "}", "1 [] [] []"},
			{"", "status: {phase: Failed, " + running + "}", "1 [] [] []"},
			{"annotations: {kubernetes.io/config.mirror: hash}", "", "hash [] [] []"},
			{"", `spec: {containers: [{ports: [{containerPort: 1}, {name: dns, containerPort: 53, protocol: UDP}]}], initContainers: [
			  {ports: [{name: init, containerPort: 2}]}, {restartPolicy: Always, ports: [{name: side, containerPort: 3}]}]}`,
				"1 [] [] [{dns udp 53} {side tcp 3}]"},
			{"", "spec: {hostNetwork: true}, status: {" + running + "}", "none"},
		} {
			c.Put(object[corev1.Pod](`{metadata: {namespace: x, name: a, uid: "1", ` + step.metadata + `}, ` + step.rest + `}`))
			settle()
			got := "none"
			if p, ok := c.inventory.Pods.Get(policy.ID{Namespace: "x", Name: "a"}); ok {
				got = fmt.Sprintf("%s %v %v %v", p.UID, p.Labels, p.Addrs, p.Ports)
			}
			if got != step.want {
				t.Errorf("%s %s gives %s, want %s", step.metadata, step.rest, got, step.want)
			}
		}
	})
}

func TestNodesAndNamespaces(t *testing.T) {
	inCluster(t, func(t *testing.T, c *cluster) {
		namespace := object[corev1.Namespace](`{metadata: {name: x, labels: {team: a}}}`)
		c.Put(namespace)
		c.Put(object[corev1.Node](`{metadata: {name: one, labels: {role: db}}, status: {addresses: [{type: Hostname, address: one},
		  {type: InternalIP, address: 10.0.0.1}, {type: ExternalIP, address: 10.0.0.1}, {type: ExternalIP, address: 'fd00::1'}]}}`))
		go c.reader.WatchInventory(t.Context(), &c.inventory, c.report)
		settle()
		const want = "&{[{role db}] [10.0.0.1 fd00::1]} map[x:[{team a}]]"
		node, _ := c.inventory.Nodes.Get("one")
		if got := fmt.Sprint(node, c.inventory.Namespaces.All()); got != want || c.inventory.Pods.Extent() != publish.Complete {
			t.Errorf("got %s, want %s and a complete list of no pods", got, want)
		}
		c.Delete(namespace)
		if settle(); c.inventory.Namespaces.Len() > 0 {
			t.Error("a deleted namespace stays")
		}
	})
}

func TestAPodWaitsForItsNamespace(t *testing.T) {
	inCluster(t, func(t *testing.T, c *cluster) {
		pod := func(namespace, name string) *corev1.Pod {
			return &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}}
		}
		expect := func(extent publish.Extent, want string) {
			t.Helper()
			settle()
			pods := &c.inventory.Pods
			if got := fmt.Sprint(slices.SortedFunc(maps.Keys(pods.All()), policy.ID.Compare)); got != want || pods.Extent() != extent {
				t.Fatalf("the pods are %s of the extent %d, want %s of %d", got, pods.Extent(), want, extent)
			}
		}
		c.Put(namespace("old"))
		c.Put(pod("old", "a"))
		c.Forbid("namespaces")
		go c.reader.WatchInventory(t.Context(), &c.inventory, c.report)
		expect(publish.Unknown, "[]")
		c.Forbid()
		expect(publish.Complete, "[old/a]")
		c.Put(pod("new", "a"))
		c.Put(pod("new", "brief"))
		c.Delete(pod("new", "brief"))
		expect(publish.Complete, "[old/a]")
		c.Put(namespace("new"))
		expect(publish.Complete, "[new/a old/a]")
	})
}

func liveBytes() int {
	var m runtime.MemStats
	runtime.GC()
	runtime.GC()
	runtime.ReadMemStats(&m)
	return int(m.HeapAlloc)
}

func TestPodsComeInPagesAndLittleIsKept(t *testing.T) {
	const pods, mostEach = 2000, 800
	inCluster(t, func(t *testing.T, c *cluster) {
		pod := object[corev1.Pod](`{metadata: {namespace: shop}, spec: {containers: [{ports: [{name: web, containerPort: 80}]}]}}`)
		pod.Annotations = map[string]string{"bulk": strings.Repeat("x", 4000)}
		for i := range pods {
			pod.Name, pod.Labels = fmt.Sprintf("web-%04d", i), map[string]string{"app": fmt.Sprint(i / 10), "tier": "web"}
			pod.Status.PodIPs = []corev1.PodIP{{IP: fmt.Sprintf("10.0.%d.%d", i/256, i%256)}}
			c.Put(pod)
		}
		c.Put(namespace("shop"))
		before := liveBytes()
		go c.reader.WatchInventory(t.Context(), &c.inventory, c.report)
		settle()
		if each := (liveBytes() - before) / pods; each > mostEach || c.inventory.Pods.Len() != pods || c.Count("list pods") < 4 {
			t.Errorf("%d pods of %d bytes each came in %d pages", c.inventory.Pods.Len(), each, c.Count("list pods"))
		}
		news := c.inventory.Pods.Follow()
		news.Next()
		c.SetAway(true)
		c.Delete(pod)
		c.Expire()
		settle()
		c.SetAway(false)
		settle()
		if change := news.Next(); len(change.Put) > 0 || len(change.Deleted) != 1 {
			t.Errorf("a second listing changes %d pods and deletes %v", len(change.Put), change.Deleted)
		}
	})
}
