package source

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"os"
	"reflect"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	networkingv1 "k8s.io/api/networking/v1"

	"twill/internal/control/cluster"
	"twill/internal/control/store"
	"twill/internal/lab/etcdtest"
	"twill/internal/node/layout"
	"twill/internal/node/pods"
	"twill/internal/node/state"
	"twill/internal/node/statefile"
	"twill/internal/policy"
	"twill/internal/policy/document"
	"twill/internal/policy/etcd"
	"twill/internal/reconcile/loop"
	"twill/internal/reconcile/loop/looptest"
	"twill/internal/reconcile/publish"
	"twill/subnet"
	"twill/svc"
)

const policyNetwork = `{"Network": "10.244.0.0/16", "Backend": {"Type": "host-gw"}}`

var denyAll = document.Document{Namespace: "default", Name: "deny", NetworkPolicy: &networkingv1.NetworkPolicySpec{}}

// A policyNode is the part of a daemon that holds a lease and follows network policy.
type policyNode struct {
	*Policies
	env              *loop.Env
	folder           *state.Folder
	store            *Etcd
	wanted, enforces publish.Var[bool]
	pods             publish.MapVar[string, pods.Record]
	subnet           netip.Prefix
	stop             func()
}

func startPolicyNode(t *testing.T, settings store.Settings, paths layout.Paths) *policyNode {
	n := &policyNode{env: loop.NewEnv(slog.New(slog.DiscardHandler))}
	var err error
	n.folder, err = state.Open(paths)
	looptest.Want(t, "opening the folder", err, nil)
	n.store, err = OpenEtcd(n.env, EtcdConfig{Settings: settings, StateDir: paths.StateDir, LeaseTTL: time.Hour, RenewAfter: time.Hour})
	looptest.Want(t, "opening etcd", err, nil)
	n.wanted.Set(true)
	n.pods.Replace(nil, publish.Complete)
	n.Policies = NewPolicies(n.env, PolicyInputs{Store: n.store, StoreUp: new(publish.Value[bool]), State: n.folder,
		Wanted: &n.wanted.Value, Enforces: &n.enforces.Value, Pods: &n.pods.Map})
	ctx, cancel := context.WithCancel(t.Context())
	var wg sync.WaitGroup
	wg.Go(func() { _ = n.Run(ctx) })
	n.stop = sync.OnceFunc(func() {
		cancel()
		wg.Wait()
		n.store.Close()
		n.folder.Close()
	})
	t.Cleanup(n.stop)
	return n
}

func (n *policyNode) claim(t *testing.T, name, publicIP string) Holding {
	network, _ := subnet.ParseConfig([]byte(policyNetwork))
	h, err := n.store.Claim(t.Context(), network, subnet.Claim{Lease: subnet.Lease{ID: n.folder.ID, Node: name,
		Backend: network.Backend.Type, Blocks: []subnet.Block{{Subnet: n.subnet, PublicIP: netip.MustParseAddr(publicIP)}}}})
	looptest.Want(t, "claiming", err, nil)
	n.subnet = h.Lease.Key()
	return h
}

func (n *policyNode) addPod(name string, addr netip.Addr) {
	r := pods.Record{Name: name, Addrs: []netip.Addr{addr}, Labels: map[string]string{"namespace": "shop"}}
	n.pods.Apply(publish.Change[string, pods.Record]{Put: map[string]pods.Record{"veth" + name: r}, Extent: publish.Complete})
}

func (n *policyNode) seesPods(want ...string) func() bool {
	return func() bool {
		var names []string
		for _, pod := range n.Inventory().Pods.All() {
			names = append(names, pod.String())
		}
		slices.Sort(names)
		return n.Inventory().Pods.Extent() != publish.Unknown && slices.Equal(names, want)
	}
}

func await(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("it never came true that %s", what)
		}
	}
}

func writePolicy(t *testing.T, s *etcd.Store, d document.Document) {
	plan, err := s.Plan(t.Context(), etcd.Objects{Policies: []document.Document{d}})
	looptest.Want(t, "planning", err, nil)
	looptest.Want(t, "writing", s.Write(t.Context(), plan), nil)
}

// twoPolicyNodes gives node b the pod "api".
func twoPolicyNodes(t *testing.T) (e *etcdtest.Etcd, s *etcd.Store, a, b *policyNode) {
	e = etcdtest.Start(t, policyNetwork)
	a, b = startPolicyNode(t, e.Settings, layout.Under(t.TempDir())), startPolicyNode(t, e.Settings, layout.Under(t.TempDir()))
	a.claim(t, "a", "192.0.2.1")
	b.claim(t, "b", "192.0.2.2")
	b.addPod("api", subnet.Gateway(b.subnet).Next())
	await(t, "the policies are listed", func() bool { return min(a.All().Extent(), b.All().Extent()) == publish.Complete })
	return e, etcd.New(e.Store), a, b
}

func TestPodsArePublishedAndWatchedOnlyWhileThereIsAPolicy(t *testing.T) {
	e, s, a, b := twoPolicyNodes(t)
	idle := func() bool {
		return len(e.Dump(t, e.Keys.Pods())) == 0 && a.Inventory().Pods.Extent() == publish.Unknown &&
			!statefile.Exists(a.folder.Paths.SavedPolicies()) && !statefile.Exists(a.folder.Paths.SavedInventory())
	}
	looptest.Want(t, "being idle", idle(), true)

	nodes, _ := s.Nodes(t.Context())
	end, err := s.Census(t.Context(), nodes)
	looptest.Want(t, "the census", err, nil)
	inventory, _ := s.Inventory(t.Context())
	looptest.Want(t, "the pods that it found", inventory.Pods.Len(), 1)
	end()
	await(t, "the census leaves nothing", idle)

	writePolicy(t, s, denyAll)
	await(t, "a sees b's pod", a.seesPods("shop/api"))
	node, _ := a.Inventory().Nodes.Get(b.subnet.String())
	looptest.Want(t, "b's label", node.Labels.Get("kubernetes.io/hostname"), "b")

	await(t, "both nodes have published", func() bool { return len(e.Dump(t, e.Keys.Pods())) == 3 })
	before := e.Put(t, "/elsewhere", "")
	b.addPod("web", subnet.Gateway(b.subnet).Next().Next())
	await(t, "a sees the new pod", a.seesPods("shop/api", "shop/web"))
	kvs, _, _ := e.List(t.Context(), store.Folder(e.Keys.Pods()))
	for _, kv := range kvs {
		if kv.ModRevision > before && !strings.HasSuffix(string(kv.Key), "vethweb") {
			t.Errorf("a new pod rewrote %s", kv.Key)
		}
	}

	looptest.Want(t, "losing the keys", s.Withdraw(t.Context(), b.folder.ID), nil)
	await(t, "b writes them again", func() bool { return len(e.Dump(t, e.Keys.Pods())) == len(kvs) })
	backup, _ := cluster.TakeBackup(t.Context(), e.Store, false)
	kept := slices.DeleteFunc(slices.Collect(maps.Keys(backup.Values)), func(key string) bool { return !strings.Contains(key, "/policy/") })
	wantSame(t, "what a backup keeps", kept, []string{"/twill/policy/documents/default/deny"})

	looptest.Want(t, "deleting", s.Delete(t.Context(), denyAll.ID()), nil)
	await(t, "the last policy leaves nothing", idle)
}

func TestANodeSpeaksOnlyForItsOwnAddresses(t *testing.T) {
	e, s, a, b := twoPolicyNodes(t)
	writePolicy(t, s, denyAll)
	b.addPod("stray", subnet.Gateway(a.subnet).Next())
	b.addPod("web", subnet.Gateway(b.subnet).Next().Next())
	await(t, "a sees the pods of b's subnet", a.seesPods("shop/api", "shop/web"))

	b.wanted.Set(false)
	await(t, "a node with policy off withdraws its pods", a.seesPods())
	b.wanted.Set(true)
	await(t, "they come back", a.seesPods("shop/api", "shop/web"))

	b.stop()
	looptest.Want(t, "removing b", cluster.Free(t.Context(), e.Store, b.folder.ID), nil)
	await(t, "they go with their node", a.seesPods())
	looptest.Want(t, "b's keys", len(e.Dump(t, e.Keys.Pods()+string(b.folder.ID))), 0)
}

func TestTheRecordSaysWhetherANodeEnforces(t *testing.T) {
	_, s, a, _ := twoPolicyNodes(t)
	check := func() error {
		nodes, _ := s.Nodes(t.Context())
		return etcd.CheckEnforced(nodes)
	}
	held := a.claim(t, "a", "192.0.2.1")
	looptest.Want(t, "the check", check(), nil)
	a.enforces.Set(false)
	looptest.Want(t, "the end of the hold", held.Hold(t.Context()), nil)
	a.claim(t, "a", "192.0.2.1")
	if err := check(); err == nil || !strings.HasPrefix(err.Error(), `node "a" cannot enforce`) {
		t.Errorf("the check says %v", err)
	}
}

func TestPoliciesWithEtcdDown(t *testing.T) {
	e, s, a, _ := twoPolicyNodes(t)
	writePolicy(t, s, denyAll)
	await(t, "a sees b's pod", a.seesPods("shop/api"))
	a.stop()
	paths, down := a.folder.Paths, store.Settings{Endpoints: []string{"unix://" + t.TempDir() + "/none"}}

	n := startPolicyNode(t, down, paths)
	await(t, "the saved pods stand in", n.seesPods("shop/api"))
	wantSame(t, "the policies", n.All().All(), a.All().All())
	wantSame(t, "the pods", n.Inventory().Pods.All(), a.Inventory().Pods.All())
	looptest.Want(t, "the extent", max(n.All().Extent(), n.Inventory().Pods.Extent()), publish.Partial)
	n.stop()

	e.Put(t, e.Keys.Policies()+denyAll.ID().String(), `{"version":2}`)
	n = startPolicyNode(t, e.Settings, paths)
	await(t, "the policies are listed", func() bool { return n.All().Extent() == publish.Complete })
	wantSame(t, "the last good version", n.All().All(), a.All().All())
	n.stop()

	looptest.Want(t, "damaging the file", os.WriteFile(paths.SavedPolicies(), []byte("{"), 0o600), nil)
	n = startPolicyNode(t, down, paths)
	await(t, "the damage is reported", func() bool {
		return strings.Contains(fmt.Sprint(n.env.Health.Problems()), "saved network policy cannot be read")
	})
	looptest.Want(t, "the extent with a damaged file", n.All().Extent(), publish.Unknown)

	n = startPolicyNode(t, down, layout.Under(t.TempDir()))
	await(t, "no file is no policy", func() bool { return n.All().Extent() == publish.Partial })
}

func TestPodOf(t *testing.T) {
	pod := PodOf(pods.Record{Name: "db", Labels: map[string]string{"port.dns": "53.udp", "port.web": "80", "port.bad": "0"}})
	looptest.Want(t, "the id", pod.String(), "default/db")
	wantSame(t, "the ports", pod.Ports, []policy.NamedPort{{Name: "dns", Protocol: svc.UDP, Number: 53}, {Name: "web", Number: 80}})
}

func wantSame[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("%s: got %+v, want %+v", what, got, want)
	}
}
