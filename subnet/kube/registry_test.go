package kube

import (
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"pgregory.net/rapid"

	"twill/internal/lab/kubetest"
	"twill/subnet"
)

// bareNode returns a Node that was made in some second. Nothing has published a lease on it.
func bareNode(name, cidr string, created int64) *corev1.Node {
	return &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: name, CreationTimestamp: metav1.Unix(created, 0)},
		Spec:       corev1.NodeSpec{PodCIDR: cidr},
	}
}

func peer(name, cidr string, created int64) *corev1.Node {
	n := bareNode(name, cidr, created)
	n.Annotations = map[string]string{
		FlannelPrefix + "/kube-subnet-manager": "true",
		FlannelPrefix + "/public-ip":           "192.0.2.2",
	}
	return n
}

type cluster struct {
	*kubetest.Server
	t        *testing.T
	registry *Registry
	news     chan string
}

func start(t *testing.T, nodes ...*corev1.Node) *cluster {
	c := &cluster{Server: kubetest.New(t), t: t, news: make(chan string, 100)}
	for _, n := range append(nodes, bareNode("self", "10.244.0.0/24", 5)) {
		c.Put(n)
	}
	c.registry = New(c.Client, Config{Node: "self", SetCondition: true})
	go c.registry.Run(t.Context())
	return c
}

// want judges all news since its last call.
func (c *cluster) want(want ...string) {
	c.t.Helper()
	time.Sleep(time.Minute)
	synctest.Wait()
	var got []string
	for len(c.news) > 0 {
		got = append(got, <-c.news)
	}
	if !slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(want))) {
		c.t.Fatalf("reported %q, want %q", got, want)
	}
}

func TestWatch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := start(t, peer("a", "10.244.1.0/24", 1), peer("b", "10.244.2.0/24", 2), bareNode("c", "10.244.3.0/24", 3))
		stale := false
		go c.registry.Watch(t.Context(), func(u subnet.Update) {
			if u.Full {
				c.news <- "full"
			}
			for _, l := range u.Put {
				c.news <- fmt.Sprint(l.Node, " ", l.Key())
			}
			for _, key := range u.Deleted {
				c.news <- "-" + key.String()
			}
		}, func(err error) {
			if stale != (err != nil) {
				stale = !stale
				c.news <- fmt.Sprint("stale ", stale)
			}
		})
		c.want("full", "a 10.244.1.0/24", "b 10.244.2.0/24")

		before := c.registry.view()
		c.Put(peer("c", "10.244.3.0/24", 3))
		c.Put(peer("younger", "10.244.1.0/24", 9))
		c.Put(peer("b", "10.244.2.0/24", 2))
		c.want("c 10.244.3.0/24")
		c.Delete(peer("a", "10.244.1.0/24", 1))
		c.want("younger 10.244.1.0/24")
		if c.registry.view().changed != before.changed {
			t.Error("changes to other Nodes woke those who follow this node's config and lease")
		}

		c.SetAway(true)
		c.Delete(peer("b", "10.244.2.0/24", 2))
		c.Put(peer("d", "10.244.4.0/24", 4))
		c.Expire()
		c.want("stale true")
		c.SetAway(false)
		c.want("stale false", "-10.244.2.0/24", "d 10.244.4.0/24")
	})
}

func TestClaimAndHold(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := start(t)
		network, err := ParseNetwork([]byte(`{"Network":"10.244.0.0/16","Backend":{"Type":"vxlan"}}`))
		if err != nil {
			t.Fatal(err)
		}
		lease := subnet.Lease{Backend: subnet.VXLAN, Blocks: []subnet.Block{{PublicIP: netip.MustParseAddr("192.0.2.1")}}}
		claim := func() {
			t.Helper()
			h, err := c.registry.Claim(t.Context(), network, subnet.Claim{Lease: lease})
			if err != nil || h.Lease.Key().String() != "10.244.0.0/24" {
				t.Fatalf("claimed %+v: %v", h, err)
			}
			go func() { c.news <- fmt.Sprint("ended, failed ", h.Hold(t.Context()) != nil) }()
			c.want()
			if got := c.Node("self").Annotations[FlannelPrefix+"/public-ip"]; got != "192.0.2.1" {
				t.Fatalf("the Node shows the address %q", got)
			}
		}
		claim()
		c.Put(bareNode("self", "10.244.0.0/24", 5))
		c.want("ended, failed false")
		claim()
		c.registry.Ready()
		c.want("ended, failed false")
		claim()
		if got := c.Node("self").Status.Conditions; len(got) != 1 || got[0].Reason != "TwillIsUp" {
			t.Errorf("the conditions are %v", got)
		}
		c.SetAway(true)
		c.want("ended, failed true")
		c.SetAway(false)
		c.want()
		claim()
		if got := c.Count("patch nodes"); got != 3 {
			t.Errorf("%d patches, want one for each of three differences", got)
		}

		c.Put(peer("younger", "10.244.0.0/24", 9))
		c.want()
		c.Put(peer("older", "10.244.0.0/23", 1))
		c.want("ended, failed false")
		if _, err := c.registry.Claim(t.Context(), network, subnet.Claim{Lease: lease}); !errors.Is(err, subnet.ErrLost) {
			t.Errorf("beside an older Node with the subnet: %v", err)
		}
	})
}

func TestTheNetworkIsGuessedUntilANodeKeepsFlannelsConfig(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := start(t)
		go c.registry.WatchNetwork(t.Context(), func(n Network) {
			config, err := subnet.ParseConfig(n.Text)
			c.news <- fmt.Sprint(config.Networks(), " ", config.Backend.Type, " ", err)
		}, func(error) {})
		c.want("[10.244.0.0/16] vxlan <nil>")
		far := peer("far", "10.245.0.0/24", 1)
		c.Put(far)
		c.want("[10.244.0.0/15] vxlan <nil>")
		far.Annotations[adoptedAnnotation] = `{"Network":"10.240.0.0/12","Backend":{"Type":"host-gw"}}`
		c.Put(far)
		c.want("[10.240.0.0/12] host-gw <nil>")
		c.Delete(far)
		c.want("[10.244.0.0/16] vxlan <nil>")
	})
}

func TestAnIndexDoesNotDependOnItsHistory(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		x := newIndex("self")
		for range rapid.IntRange(1, 30).Draw(t, "changes") {
			name := rapid.SampledFrom(strings.Fields("self a b c")).Draw(t, "name")
			cidr := rapid.SampledFrom(strings.Fields("gone none 10.0.0.0/24 10.0.1.0/24 10.0.0.0/15 10.9.0.0/24")).Draw(t, "cidr")
			k := peer(name, cidr, rapid.Int64Range(1, 3).Draw(t, "created"))
			k.Annotations[adoptedAnnotation] = rapid.SampledFrom([]string{"", name}).Draw(t, "adopted")
			if cidr == "gone" {
				x.set(name, nil)
			} else {
				x.set(name, prefixOf(FlannelPrefix).trim(k))
			}
			fresh := newIndex("self")
			for name, n := range x.byName {
				fresh.set(name, n)
			}
			if !reflect.DeepEqual(x, fresh) {
				t.Fatalf("the index is %+v, and a fresh one %+v", x, fresh)
			}
		}
	})
}
