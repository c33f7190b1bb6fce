package bench

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/internal/node/podrun"
	"twill/internal/node/statefile"
	"twill/internal/policy"
	"twill/internal/policy/document"
	"twill/internal/policy/etcd"
)

// The shape of a large cluster. Each app is in one namespace, and five policies pick it.
const (
	apps, namespaces, shards = 1000, 50, 5
	manyPolicies             = 5 * apps
	localPods, podsPerPeer   = 110, 100
)

// A population writes the objects of network policy straight to a cluster's etcd, in twill's form or in Kubernetes'.
type population struct {
	b *testing.B
	*labtest.Bed
}

func namespaceOf(app int) string { return fmt.Sprint("team-", app%namespaces) }

// member returns the pod with a number, without its address.
func member(n int) podrun.Spec {
	app := n % apps
	return podrun.Spec{Namespace: namespaceOf(app), Name: fmt.Sprintf("app-%d-6d4cf56db6-%05d", app, n), UID: fmt.Sprintf("%036d", n), Labels: map[string]string{
		policy.NamespaceLabel: namespaceOf(app), "app": fmt.Sprint("app-", app), "shard": fmt.Sprint(n / namespaces % shards),
		"pod-template-hash": fmt.Sprintf("6d4cf%05d", app), "version": "1.2.3",
	}}
}

func labelled(key, value string) *metav1.LabelSelector {
	return &metav1.LabelSelector{MatchLabels: map[string]string{key: value}}
}

// numberedPolicy lets its app hear from another app, and talk to a shard of some namespace.
func numberedPolicy(n int) document.Document {
	app, other := n%apps, (n*7+n/apps*131)%apps
	peer := func(namespace int, pods *metav1.LabelSelector) []networkingv1.NetworkPolicyPeer {
		return []networkingv1.NetworkPolicyPeer{{NamespaceSelector: labelled(policy.NameLabel, namespaceOf(namespace)), PodSelector: pods}}
	}
	ports := []networkingv1.NetworkPolicyPort{{Protocol: new(corev1.ProtocolTCP), Port: new(intstr.FromInt(servedPort))}}
	return document.Document{Namespace: namespaceOf(app), Name: fmt.Sprint("policy-", n), NetworkPolicy: &networkingv1.NetworkPolicySpec{
		PodSelector: *labelled("app", fmt.Sprint("app-", app)),
		PolicyTypes: []networkingv1.PolicyType{"Ingress", "Egress"},
		Ingress:     []networkingv1.NetworkPolicyIngressRule{{From: peer(other, labelled("app", fmt.Sprint("app-", other))), Ports: ports}},
		Egress:      []networkingv1.NetworkPolicyEgressRule{{To: peer(other, labelled("shard", fmt.Sprint(n/apps))), Ports: ports}},
	}}
}

func put[T any](p population, key string, object T) clientv3.Op {
	text, err := json.Marshal(object)
	if p.Kube == nil {
		text, err = statefile.Format[T]{Version: 1}.Encode(object)
	}
	labtest.Check(p.b, err)
	return clientv3.OpPut(key, string(text))
}

func (p population) write(ops ...clientv3.Op) {
	labtest.Check(p.b, p.Store.Write(p.b.Context(), ops...))
}

func (p population) namespace(name string, labels map[string]string) clientv3.Op {
	if p.Kube == nil {
		return put(p, p.Store.Keys.Namespaces()+name, document.Namespace{Name: name, Labels: labels})
	}
	return put(p, "/registry/namespaces/"+name, corev1.Namespace{
		TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Namespace"}, ObjectMeta: metav1.ObjectMeta{Name: name, Labels: labels}})
}

func (p population) policy(d document.Document) clientv3.Op {
	if p.Kube == nil {
		return put(p, p.Store.Keys.Policies()+d.ID().String(), d)
	}
	return put(p, "/registry/networkpolicies/"+d.ID().String(), networkingv1.NetworkPolicy{
		TypeMeta:   metav1.TypeMeta{APIVersion: "networking.k8s.io/v1", Kind: "NetworkPolicy"},
		ObjectMeta: metav1.ObjectMeta{Namespace: d.Namespace, Name: d.Name}, Spec: *d.NetworkPolicy})
}

// remotePod returns the write of the pod with a number, on a peer that only the store knows.
func (p population) remotePod(n int, s podrun.Spec) clientv3.Op {
	peer := n / podsPerPeer
	addr := netip.AddrFrom4([4]byte{10, byte(130 + peer>>8), byte(peer), byte(2 + n%podsPerPeer)})
	if p.Kube != nil {
		return p.kubePod(s, fmt.Sprint("peer-", peer), addr)
	}
	return put(p, fmt.Sprintf("%s%026d/veth%d", p.Store.Keys.Pods(), peer, n), etcd.Pod{Name: s.Name, Labels: s.Labels, Addrs: []netip.Addr{addr}})
}

// kubePod is about as large as a plain Deployment's.
func (p population) kubePod(s podrun.Spec, node string, addr netip.Addr) clientv3.Op {
	pod := corev1.Pod{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"},
		ObjectMeta: metav1.ObjectMeta{Namespace: s.Namespace, Name: s.Name, UID: types.UID(s.UID), Labels: s.Labels, CreationTimestamp: metav1.NewTime(time.Unix(1e9, 0))},
		Spec:       corev1.PodSpec{NodeName: node, Containers: []corev1.Container{{Name: "main", Image: "app:1.2.3", Ports: []corev1.ContainerPort{{Name: "http", ContainerPort: 80}}}}},
		Status:     corev1.PodStatus{Phase: corev1.PodRunning},
	}
	for i := range 10 {
		pod.Spec.Containers[0].Env = append(pod.Spec.Containers[0].Env, corev1.EnvVar{Name: fmt.Sprint("SETTING_", i), Value: s.UID})
		pod.Status.Conditions = append(pod.Status.Conditions, corev1.PodCondition{Type: corev1.PodConditionType(fmt.Sprint("Condition", i)), Status: "True"})
	}
	if addr.IsValid() {
		pod.Status.PodIP, pod.Status.PodIPs = addr.String(), []corev1.PodIP{{IP: addr.String()}}
	}
	return put(p, "/registry/pods/"+s.Namespace+"/"+s.Name, pod)
}

// start runs a real pod.
func (p population) start(n *lab.Node, s podrun.Spec) *lab.Pod {
	pod := labtest.PodOf(p.b, n, s)
	if p.Kube != nil {
		p.write(p.kubePod(s, n.Name, pod.Addrs[0]))
	}
	return pod
}

// fill writes all but the real pods, whose numbers come first.
func (p population) fill(pods int) {
	var ops []clientv3.Op
	for n := range namespaces {
		ops = append(ops, p.namespace(namespaceOf(n), nil))
	}
	for n := localPods + 1; n < pods; n++ {
		ops = append(ops, p.remotePod(n, member(n)))
	}
	for peer := 0; p.Kube == nil && peer < pods/podsPerPeer; peer++ {
		_, keys := peerKeys(p.b, p.Bed, peer)
		ops = append(ops, keys...)
	}
	for n := range manyPolicies {
		ops = append(ops, p.policy(numberedPolicy(n)))
	}
	p.write(ops...)
}
