package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/internal/policy/review"
	"twill/svc"
)

func TestADryRunListsTheConnectionsThatAPolicyWouldCut(t *testing.T) {
	t.Parallel()
	b := labtest.New(t, 2, labtest.On("nftables", lab.Dual))
	near, far := b.Nodes[0], b.Nodes[1]
	db, api := labtest.Pod(t, near, "db"), labtest.Pod(t, far, "api")
	neighbour, stranger := labtest.Pod(t, near, "neighbour"), labtest.Pod(t, far, "stranger")
	service := b.Apply(t, labtest.Web("db", db.Host))
	open := func(from *lab.Host, to svc.Frontend) {
		labtest.Reach(t, from, to)
		_, err := labtest.Dial(t, from, to).Ask(0)
		labtest.Check(t, err)
	}
	open(api.Host, lab.At(svc.TCP, db.Addrs[0], labtest.EchoPort))
	open(near.Host, lab.At(svc.TCP, db.Addrs[0], labtest.EchoPort))
	open(neighbour.Host, lab.At(svc.TCP, service.ClusterIPs[0], 80))
	open(stranger.Host, lab.At(svc.UDP, db.Addrs[1], labtest.EchoPort))

	create := strings.Fields(fmt.Sprint("policy create db --to name=db --from name=api --dry-run --port ", labtest.EchoPort))
	var preview struct{ Cuts []review.Cut }
	labtest.Check(t, json.Unmarshal([]byte(labtest.Twill(t, near, append(create, "-o", "json")...)), &preview))
	var cuts []string
	for _, cut := range preview.Cuts {
		cuts = append(cuts, fmt.Sprintf("%s to %s on %d/%s", cut.ClientPod, cut.ServerPod, cut.Server.Port(), cut.Protocol))
	}
	want := []string{
		fmt.Sprintf("default/neighbour to default/db on %d/tcp", labtest.EchoPort),
		fmt.Sprintf("default/stranger to default/db on %d/udp", labtest.EchoPort),
	}
	if slices.Sort(cuts); !slices.Equal(slices.Compact(cuts), want) {
		t.Errorf("the cuts are %q, want %q", cuts, want)
	}
	text := labtest.Twill(t, near, create...)
	labtest.Contains(t, text, "created (dry run)", "default/neighbour:", "ingress of default/db")
	t.Log(text)
	labtest.Contains(t, labtest.Twill(t, near, "policy", "list", "-o", "json"), "[]")
}

func TestAPolicyIsRefusedBesideTheUserspaceEngine(t *testing.T) {
	t.Parallel()
	b := labtest.New(t, 1, labtest.On("userspace", lab.Dual))
	labtest.Eventually(t, func() error {
		if _, err := b.Nodes[0].Twill("policy", "create", "db", "--to", "app=db", "--dry-run"); !strings.Contains(fmt.Sprint(err), "userspace engine") {
			return fmt.Errorf("want a refusal, got: %w", err)
		}
		return nil
	})
}

func TestTheFirstPolicyCostsItsClientsNoDatagram(t *testing.T) {
	t.Parallel()
	b := labtest.New(t, 2, labtest.On("nftables", lab.Dual))
	near, far := b.Nodes[0], b.Nodes[1]
	db, api, stranger := labtest.Pod(t, near, "db"), labtest.Pod(t, far, "api"), labtest.Pod(t, far, "stranger")
	to := lab.At(svc.UDP, db.Addrs[0], labtest.EchoPort)
	labtest.Reach(t, api.Host, to)
	conn := labtest.Dial(t, api.Host, to)
	load := labtest.Repeat(1000/labtest.Slowdown(), 1, func(int) error {
		_, err := conn.Ask(0)
		return err
	})
	labtest.Reach(t, stranger.Host, to)
	// The client's node is slow to publish its pods, and the policy must wait for it.
	labtest.Check(t, far.Signal(syscall.SIGSTOP))
	woken := make(chan error, 1)
	time.AfterFunc(time.Second, func() { woken <- far.Signal(syscall.SIGCONT) })
	defer func() { labtest.Check(t, <-woken) }()
	labtest.Twill(t, near, "policy", "create", "db", "--to", "name=db", "--from", "name=api")
	labtest.Eventually(t, func() error {
		if _, err := stranger.Ask(to, labtest.Glance()); err == nil {
			return errors.New("the stranger is still admitted")
		}
		return nil
	})
	load.Await(t, 1)
	load.Stop(t, 0)
}
