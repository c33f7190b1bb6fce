package kubeapi

import (
	"bytes"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"sigs.k8s.io/yaml"
)

func samplePods(t testing.TB) (whole, pruned *corev1.Pod) {
	whole = new(corev1.Pod)
	err := yaml.UnmarshalStrict([]byte(`{apiVersion: v1, kind: Pod, metadata: {name: a, namespace: b, uid: c, resourceVersion: "4",
	  creationTimestamp: "2020-01-01T00:00:00Z", labels: {d: e}, annotations: {f: g}}, status: {phase: Running, podIPs: [{ip: 10.0.0.1}]},
	  spec: {hostNetwork: true, containers: [{ports: [{name: h, containerPort: 1}]}],
	  initContainers: [{restartPolicy: Always, ports: [{name: i, containerPort: 2, protocol: UDP}]}]}}`), whole)
	if err != nil {
		t.Fatal(err)
	}
	pruned = whole.DeepCopy()
	whole.Finalizers, whole.Spec.NodeName, whole.Spec.Containers[0].Image, whole.Status.Message = []string{"j"}, "k", "l", "m"
	return whole, pruned
}

func wireCodec(t testing.TB) runtime.Serializer {
	scheme := runtime.NewScheme()
	if err := corev1.AddToScheme(scheme); err != nil {
		t.Fatal(err)
	}
	return protobuf.NewSerializer(scheme, scheme)
}

func TestOnlyPodsArePruned(t *testing.T) {
	codec := wireCodec(t)
	whole, pruned := samplePods(t)
	list := func(pod *corev1.Pod) *corev1.PodList {
		item := corev1.Pod{ObjectMeta: pod.ObjectMeta, Spec: pod.Spec, Status: pod.Status}
		return &corev1.PodList{
			TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "PodList"},
			ListMeta: metav1.ListMeta{ResourceVersion: "5", Continue: "more"},
			Items:    []corev1.Pod{item, item},
		}
	}
	other := &corev1.PodTemplate{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "PodTemplate"}, ObjectMeta: whole.ObjectMeta}
	for sent, want := range map[runtime.Object]runtime.Object{whole: pruned, list(whole): list(pruned), other: other} {
		var wire bytes.Buffer
		if err := codec.Encode(sent, &wire); err != nil {
			t.Fatal(err)
		}
		got, _, err := podPruner{codec}.Decode(wire.Bytes(), nil, nil)
		if diff := cmp.Diff(want, got); err != nil || diff != "" {
			t.Errorf("%T: %v: %s", sent, err, diff)
		}
	}
}

func FuzzPrune(f *testing.F) {
	whole, _ := samplePods(f)
	message, _ := whole.Marshal() // A Pod always can be.
	f.Add(message)
	f.Fuzz(func(t *testing.T, message []byte) {
		once, ok := prune(nil, message, podShape)
		if twice, again := prune(nil, once, podShape); ok && (!again || !bytes.Equal(once, twice) || len(once) > len(message)) {
			t.Errorf("%x gives %x, and then %x", message, once, twice)
		}
	})
}
