package cluster

import (
	"path/filepath"
	"strings"
	"testing"
	"time"

	"twill/internal/control/cluster"
	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/internal/node/podrun"
	"twill/internal/node/statefile"
)

func TestBadTokens(t *testing.T) {
	b := newBed(t, lab.IPv4)
	first, token := b.first(t)
	elsewhere, foreignToken := b.first(t)
	expired, revoked := newToken(t, first, "--ttl", "1ms"), newToken(t, first)
	labtest.Twill(t, first, "token", "revoke", revoked)
	labtest.Contains(t, labtest.Twill(t, first, "token", "list"), "valid", "expired", "revoked")
	wrong, err := cluster.ParseToken(token)
	labtest.Check(t, err)
	wrong.Secret = strings.Repeat("a", len(wrong.Secret))
	redirected := strings.Replace(foreignToken, elsewhere.Addrs[0].String(), first.Addrs[0].String(), 1)

	n := b.Machine(t)
	for args, want := range map[string]string{
		token[:len(token)-20]:         "not a whole token",
		wrong.Text():                  "no such token",
		expired:                       "the token expired",
		revoked:                       "the token was revoked",
		redirected:                    "certificate authority is not the expected one",
		token + " --server":           "for the role worker, not server",
		token + " --admin":            "for the role worker, not admin",
		token + " --node-name node-1": `already has a node named "node-1"`,
	} {
		if refused(t, n, "join --foreground "+args, want); statefile.Exists(n.Paths.StateDir) {
			t.Fatalf("the refusal %q has left files", want)
		}
	}
	refused(t, elsewhere, "join --foreground "+token, "another certificate authority", "twill reset")

	store := "service list --etcd-endpoints " + cluster.URL(first.Addrs[0], cluster.StorePort) + " --etcd-cafile " + filepath.Join(first.Paths.StateDir, "cluster/ca.crt")
	foreign := filepath.Join(elsewhere.Paths.StateDir, "cluster/node.")
	for line, want := range map[string]string{
		store: "only those with a certificate",
		store + " --etcd-certfile " + foreign + "crt --etcd-keyfile " + foreign + "key": "different authorities",
	} {
		refused(t, n, line, want)
	}
}

func TestRoles(t *testing.T) {
	b := newBed(t, lab.IPv4)
	first, token := b.first(t)
	worker, laptop := b.join(t, token), b.Machine(t)
	labtest.Twill(t, laptop, "join", "--admin", newToken(t, first, "--role", "admin"))
	createWeb(t, laptop, "web")
	newToken(t, laptop)
	labtest.Contains(t, labtest.Twill(t, worker, "service", "list"), "web")
	labtest.Contains(t, labtest.Twill(t, worker, "node", "list"), first.Name)
	for _, line := range []string{
		"service create mine --port 80", "service delete web", "service update web --port 81", "network set --cluster-domain example.com",
		"token create", "token list", "node remove --force node-1",
	} {
		refused(t, worker, line, `node "node-2" is a worker`, "on a server, or with an admin credential")
	}
	labtest.Twill(t, first, "node", "remove", laptop.Name)
	refused(t, laptop, "service list", "was removed")
}

func TestRemovedNodeIsCutOff(t *testing.T) {
	b := newBed(t, lab.IPv4)
	first, token := b.first(t)
	worker := b.join(t, token)
	pod, had := labtest.Pod(t, worker, "web-a"), labtest.Ready(t, worker).Subnets[0]
	web := createWeb(t, first, "web")
	labtest.AwaitServers(t, first.Host, web, "web-a")
	conn := labtest.Dial(t, first.Host, web)

	refused(t, first, "node remove node-2", "is running", "--force")
	labtest.Twill(t, first, "node", "remove", "node-2", "--force")
	labtest.Check(t, first.Await(labtest.Context(t), func(s lab.Status) bool { return s.Peers == 0 }))
	labtest.AwaitServers(t, first.Host, web)
	conn.SetPatience(labtest.Glance())
	if _, err := conn.Ask(0); err == nil {
		t.Errorf("a connection to %s has outlived its node", pod.Name)
	}
	labtest.Check(t, worker.Await(labtest.Context(t), func(s lab.Status) bool { return !s.Ready }))
	_, err := worker.AddPod(labtest.Context(t), podrun.Spec{})
	labtest.Refused(t, err, "was removed from the cluster", "twill reset")
	refused(t, worker, "service list", "was removed")

	// Its watches have ended too, so it never hears of this one.
	createWeb(t, first, "later")
	time.Sleep(5 * labtest.Glance())
	if status, err := worker.Status(t.Context()); err != nil || status.Services != 1 {
		t.Errorf("the removed node says %+v, %v", status, err)
	}
	if got := labtest.Ready(t, b.join(t, token)).Subnets[0]; got != had {
		t.Errorf("the next node got %s, and not the freed %s", got, had)
	}
	worker.Kill()
	launch(t, worker, "join", token)
	awaitLog(t, worker, "The token was not used: .* was removed")
	worker.Kill()
	labtest.Twill(t, worker, "reset", "--force")
	up(t, worker, "join", token)
}
