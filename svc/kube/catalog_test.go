package kube

import (
	"bytes"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"twill/internal/lab/kubetest"
	"twill/subnet"
	"twill/svc"
)

func kubeService(name string, externalIPs ...string) *corev1.Service {
	return &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Name: name, Namespace: "ns"},
		Spec: corev1.ServiceSpec{
			ClusterIPs:  []string{"10.96.0.1"},
			Ports:       []corev1.ServicePort{{Port: 80}},
			ExternalIPs: externalIPs,
		},
	}
}

func kubeSlice(name, service, addr string) *discoveryv1.EndpointSlice {
	labels := map[string]string{discoveryv1.LabelServiceName: service}
	return &discoveryv1.EndpointSlice{
		ObjectMeta: metav1.ObjectMeta{Name: name, Namespace: "ns", Labels: labels},
		Ports:      []discoveryv1.EndpointPort{{Name: new(""), Port: new(int32(80))}},
		Endpoints:  []discoveryv1.Endpoint{{Addresses: []string{addr}}},
	}
}

// A watcher keeps what a catalog reports, as text.
type watcher struct {
	*kubetest.Server
	t       *testing.T
	catalog *Catalog
	log     bytes.Buffer
	news    chan string
	stale   chan error
}

func newWatcher(t *testing.T) *watcher {
	w := &watcher{Server: kubetest.New(t), t: t, news: make(chan string, 100), stale: make(chan error, 1000)}
	w.catalog = New(w.Client, Config{Log: slog.New(slog.NewTextHandler(&w.log, nil))})
	return w
}

func (w *watcher) start() {
	go w.catalog.Watch(w.t.Context(), func(u svc.Update) {
		if u.Full {
			w.news <- "full"
		}
		for _, s := range u.Put {
			addrs := slices.Clone(s.ExternalIPs)
			for _, e := range s.Endpoints {
				addrs = append(addrs, e.Addr)
			}
			w.news <- fmt.Sprint(s.Name, addrs)
		}
		for _, id := range u.Deleted {
			w.news <- "-" + string(id)
		}
	}, func(err error) { w.stale <- err })
}

// want judges all that has been reported since its last call.
func (w *watcher) want(want ...string) {
	w.t.Helper()
	time.Sleep(time.Minute)
	synctest.Wait()
	var got []string
	for len(w.news) > 0 {
		got = append(got, <-w.news)
	}
	if !slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(want))) {
		w.t.Fatalf("reported %q, want %q", got, want)
	}
}

func (w *watcher) lastReport() (err error) {
	for len(w.stale) > 0 {
		err = <-w.stale
	}
	return err
}

func TestOnlyWhatChangesIsReported(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWatcher(t)
		w.Put(kubeService("a"))
		w.Put(kubeService("b"))
		w.Put(kubeSlice("one", "a", "10.244.0.1"))
		w.start()
		w.want("full", "a[10.244.0.1]", "b[]")
		w.Put(kubeSlice("two", "a", "10.244.0.2"))
		w.want("a[10.244.0.1 10.244.0.2]")
		w.Put(kubeSlice("one", "b", "10.244.0.1"))
		w.want("a[10.244.0.2]", "b[10.244.0.1]")

		w.Put(kubeService("a"))
		w.Put(kubeSlice("one", "b", "10.244.0.1"))
		w.Put(kubeSlice("early", "c", "10.244.0.3"))
		w.want()
		w.Put(kubeService("c"))
		w.want("c[10.244.0.3]")

		w.Delete(kubeSlice("two", "a", "10.244.0.2"))
		w.Delete(kubeService("b"))
		headless := kubeService("c")
		headless.Spec.ClusterIPs = []string{"None"}
		w.Put(headless)
		w.want("a[]", "-ns/b", "-ns/c")
	})
}

func TestAnOutageAndAnExpiredWatch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWatcher(t)
		w.SetAway(true)
		for _, name := range []string{"stays", "goes", "changes"} {
			w.Put(kubeService(name))
			w.Put(kubeSlice(name, name, "10.244.0.1"))
		}
		w.start()
		w.want()
		if err := w.lastReport(); !errors.Is(err, subnet.ErrUnreachable) {
			t.Fatalf("while the server is away: %v", err)
		}
		w.SetAway(false)
		w.want("full", "stays[10.244.0.1]", "goes[10.244.0.1]", "changes[10.244.0.1]")

		w.SetAway(true)
		w.Delete(kubeService("goes"))
		w.Delete(kubeSlice("changes", "changes", "10.244.0.1"))
		w.Expire()
		w.want()
		w.SetAway(false)
		w.want("-ns/goes", "changes[]")
		if err := w.lastReport(); err != nil || w.Count("list services") != 2 {
			t.Errorf("after %d listings: %v", w.Count("list services"), err)
		}
	})
}

func TestSetReserved(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWatcher(t)
		w.Put(kubeService("plain"))
		w.Put(kubeService("a", "10.1.0.1", "192.0.2.1"))
		w.Put(kubeService("b", "10.2.0.1"))
		first, second := netip.MustParsePrefix("10.1.0.0/16"), netip.MustParsePrefix("10.2.0.0/16")
		w.catalog.SetReserved([]netip.Prefix{first})
		w.start()
		w.want("full", "plain[]", "a[192.0.2.1]", "b[10.2.0.1]")
		w.catalog.SetReserved([]netip.Prefix{first, second})
		w.want("b[]")
		w.catalog.SetReserved([]netip.Prefix{second})
		w.want("a[10.1.0.1 192.0.2.1]")
		if log := w.log.String(); strings.Count(log, "is not served") != 2 || w.Count("list services") != 1 {
			t.Errorf("after %d listings the log is:\n%s", w.Count("list services"), log)
		}
	})
}

func TestAClusterWithoutServiceCIDRsHasNoRanges(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		reports := make(chan []netip.Prefix, 10)
		go WatchRanges(t.Context(), kubetest.New(t).Client, func(ranges []netip.Prefix) { reports <- ranges })
		time.Sleep(absentInterval + time.Minute)
		if n := len(reports); n != 2 || <-reports != nil {
			t.Errorf("%d reports, want an empty one for each of two tries", n)
		}
	})
}
