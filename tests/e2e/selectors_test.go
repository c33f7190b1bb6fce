package e2e

import (
	"net"
	"net/http"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/internal/node/podrun"
	"twill/svc"
)

func selecting(selector svc.Selector) svc.Service {
	s := labtest.Web("web")
	s.Selector = selector
	return s
}

func TestSelectorsFollowPods(t *testing.T) {
	t.Parallel()
	labtest.Engines(t, func(t *testing.T, engine string) {
		t.Parallel()
		b := labtest.New(t, 2, labtest.On(engine, lab.Dual))
		near, far := b.Nodes[0], b.Nodes[1]
		client := labtest.Pod(t, near, "client")
		labtest.PodOf(t, near, podrun.Spec{Name: "web-a", Labels: map[string]string{"tier": "front"}})
		labtest.Pod(t, far, "web-b")
		labtest.PodOf(t, far, podrun.Spec{Name: "db", Labels: map[string]string{"tier": "front"}})
		s := b.Put(t, selecting(svc.Selector{"name": "web-*", "tier": "front"}))
		expect := func(names ...string) {
			t.Helper()
			for _, addr := range s.ClusterIPs {
				labtest.AwaitServers(t, client.Host, lab.At(svc.TCP, addr, 80), names...)
			}
		}
		expect("web-a")
		labtest.Contains(t, labtest.Twill(t, far, "pods", "label", "web-b", "tier=front"), "tier=front")
		leaves := labtest.PodOf(t, far, podrun.Spec{Name: "web-c", Labels: map[string]string{"tier": "front"}})
		dies := labtest.PodOf(t, far, podrun.Spec{Name: "web-d", Labels: map[string]string{"tier": "front"}})
		expect("web-a", "web-b", "web-c", "web-d")
		labtest.Contains(t, labtest.Twill(t, near, "service", "show", "web"), "name=web-*,tier=front", "web-c on node-2, ready")
		labtest.Check(t, leaves.Remove(t.Context()))
		dies.Destroy()
		labtest.Twill(t, near, "pods", "label", "web-a", "tier-")
		expect("web-b")
		labtest.Twill(t, near, "service", "update", "web", "--selector", "name=d?")
		expect("db")
		labtest.Twill(t, near, "service", "update", "web", "--selector", "")
		expect()
	})
}

func TestEndpointsLeaveOnEvidenceAlone(t *testing.T) {
	t.Parallel()
	labtest.NeedEngine(t, "nftables")
	b := labtest.New(t, 3, labtest.On("nftables", lab.IPv4))
	labtest.Pod(t, b.Nodes[1], "web-a")
	labtest.Pod(t, b.Nodes[2], "web-b")
	client, web := b.Nodes[0].Host, lab.At(svc.TCP, b.Put(t, selecting(svc.Selector{"name": "web-*"})).ClusterIPs[0], 80)
	labtest.AwaitServers(t, client, web, "web-a", "web-b")

	// One daemon stops while its pod goes on, and the other node loses power. By the time that the
	// second is missed, the first has been out of touch for longer than any check takes.
	labtest.Check(t, b.Nodes[1].Stop())
	labtest.Sh(t, b.Router, "ip link set "+b.Nodes[2].Port()+" down")
	b.Nodes[2].Kill()
	awaitShown(t, b.Nodes[0], "web-b on node-3, unready: its node is out of touch")
	labtest.AwaitServers(t, client, web, "web-a")

	labtest.Sh(t, b.Router, "ip link set "+b.Nodes[2].Port()+" up")
	labtest.AwaitServers(t, client, web, "web-a", "web-b")
	b.StopEtcd()
	labtest.Problem(t, b.Nodes[0], "etcd at")
	labtest.AwaitServers(t, client, web, "web-a", "web-b")
}

func awaitShown(t *testing.T, n *lab.Node, text string) {
	t.Helper()
	// A dead node's key in the store lasts for half of the usual patience by itself.
	for deadline := time.Now().Add(2 * labtest.Patience()); time.Now().Before(deadline); time.Sleep(labtest.Glance()) {
		if strings.Contains(labtest.Twill(t, n, "service", "show", "web"), text) {
			return
		}
	}
	labtest.Contains(t, labtest.Twill(t, n, "service", "show", "web"), text)
}

// serveStatus answers /healthz on port 9000 with whatever status it is set to.
func serveStatus(t *testing.T, h *lab.Host, first int32) *atomic.Int32 {
	t.Helper()
	status, mux := new(atomic.Int32), http.NewServeMux()
	status.Store(first)
	mux.HandleFunc("/healthz", func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(int(status.Load())) })
	server := &http.Server{Handler: mux}
	labtest.Check(t, h.Do(func() error {
		l, err := net.Listen("tcp", ":9000")
		if err == nil {
			go func() { _ = server.Serve(l) }()
		}
		return err
	}))
	t.Cleanup(func() { _ = server.Close() })
	return status
}

func TestHealthChecks(t *testing.T) {
	t.Parallel()
	labtest.NeedEngine(t, "nftables")
	b := labtest.New(t, 2, labtest.On("nftables", lab.IPv4))
	outsider, err := b.AddOutsider("outsider", 100)
	labtest.Check(t, err)
	labtest.Serve(t, outsider, labtest.EchoPort)
	near, pod := b.Nodes[0], labtest.Pod(t, b.Nodes[1], "web-a")
	podStatus, outsiderStatus := serveStatus(t, pod.Host, http.StatusServiceUnavailable), serveStatus(t, outsider, http.StatusFound)
	labtest.Twill(t, near, "service", "create", "web", "--ip", "10.96.0.5", "--port", "80:8080", "--selector", "name=web-*",
		"--endpoint", outsider.Addrs[0].String(), "--health-check", "http:9000/healthz", "--health-check-interval", "1s")
	web := lab.At(svc.TCP, netip.MustParseAddr("10.96.0.5"), 80)
	awaitShown(t, near, "web-a on node-2, unready: HTTP status 503")
	labtest.AwaitServers(t, near.Host, web, "outsider")
	podStatus.Store(http.StatusOK)
	outsiderStatus.Store(http.StatusNotFound)
	labtest.AwaitServers(t, near.Host, web, "web-a")

	labtest.Twill(t, near, "service", "update", "web", "--health-check", "tcp")
	labtest.AwaitServers(t, near.Host, web, "outsider", "web-a")
	pod.Silence()
	outsider.Silence()
	awaitShown(t, near, "web-a on node-2, unready: connection refused")
	awaitShown(t, near, "192.0.2.100, weight 1, unready: connection refused")
	labtest.Serve(t, outsider, labtest.EchoPort)
	labtest.AwaitServers(t, near.Host, web, "outsider")
}
