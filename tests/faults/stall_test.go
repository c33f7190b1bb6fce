package faults

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httputil"
	"os"
	"path"
	"path/filepath"
	"slices"
	"sync/atomic"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"twill/internal/lab"
	"twill/internal/lab/kubetest"
	"twill/internal/lab/labtest"
	"twill/svc"
)

// stallingAPI serves a node its Node from the router, and while stalled answers no request for services.
func stallingAPI(t *testing.T, b *labtest.Bed, n *lab.Node) (stalled *atomic.Bool) {
	api, stalled := kubetest.New(t), new(atomic.Bool)
	api.Put(&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: n.Name}, Spec: corev1.NodeSpec{PodCIDR: "10.244.1.0/24"}})
	proxy := &httputil.ReverseProxy{Rewrite: func(*httputil.ProxyRequest) {}, Transport: api, FlushInterval: -1}
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if resource := path.Base(r.URL.Path); stalled.Load() && (resource == "services" || resource == "endpointslices") {
			<-r.Context().Done()
			return
		}
		proxy.ServeHTTP(w, r)
	})}
	labtest.Check(t, b.Router.Do(func() error {
		l, err := net.Listen("tcp", ":6443")
		if err == nil {
			go func() { _ = server.Serve(l) }()
		}
		return err
	}))
	t.Cleanup(func() { _ = server.Close() })

	const form = `{apiVersion: v1, kind: Config, current-context: lab, contexts: [{name: lab, context: {cluster: lab}}],
  clusters: [{name: lab, cluster: {server: "http://%s:6443"}}]}`
	kubeconfig := filepath.Join(t.TempDir(), "kubeconfig")
	labtest.Check(t, os.WriteFile(kubeconfig, fmt.Appendf(nil, form, b.Router.Addrs[0]), 0o600))
	n.Flags = []string{"--kube-subnet-mgr", "--kubeconfig-file", kubeconfig, "--net-config-path", kubeconfig + ".none"}
	return stalled
}

func TestMasqueradeAndHostPortsDoNotWaitForServices(t *testing.T) {
	t.Parallel()
	labtest.Engines(t, func(t *testing.T, engine string) {
		t.Parallel()
		b := labtest.Empty(t, labtest.On(engine, lab.IPv4))
		n := b.Machine(t)
		stalled := stallingAPI(t, b, n)
		usual := n.Flags
		n.Flags = append(slices.Clone(usual), "--ip-masq=false")
		labtest.Start(t, n)
		pod := labtest.PodOf(t, n, withHostPort("web", hostPort))
		labtest.Serve(t, b.Router, labtest.EchoPort)

		// The next daemon has both to add, beside rules for services that it cannot judge.
		labtest.Check(t, errors.Join(n.Stop(), os.RemoveAll(filepath.Join(n.Paths.StateDir, "services.json"))))
		labtest.Sh(t, n.Host, "nft delete table inet twill-hostports")
		n.Flags = usual
		stalled.Store(true)
		labtest.Check(t, n.Start())
		if got := labtest.Reach(t, pod.Host, echo(svc.TCP, b.Router)).Client; got != n.Addrs[0] {
			t.Errorf("the router saw %s, want the node's address", got)
		}
		labtest.Reach(t, b.Router, lab.At(svc.TCP, n.Addrs[0], hostPort))
	})
}
