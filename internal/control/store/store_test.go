package store_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"twill/internal/control/store"
	"twill/internal/lab/etcdtest"
	"twill/internal/lab/labtest"
)

func TestMain(m *testing.M) { labtest.Main(m) }

// mirror returns a function that waits until a mirror of /test/x/ holds what the store does.
func mirror(t *testing.T, e *etcdtest.Etcd, s *store.Store) (catchUp func()) {
	var (
		mu   sync.Mutex
		have map[string]string
		wg   sync.WaitGroup
	)
	ctx, cancel := context.WithCancel(t.Context())
	t.Cleanup(func() { cancel(); wg.Wait() })
	wg.Go(func() {
		s.Mirror(ctx, store.Folder("/test/x/"), func(c store.Change) {
			mu.Lock()
			defer mu.Unlock()
			if c.Full {
				have = map[string]string{}
			}
			for _, key := range c.Deleted {
				delete(have, key)
			}
			for _, kv := range c.Put {
				have[string(kv.Key)] = string(kv.Value)
			}
		}, func(error) {})
	})
	return func() {
		t.Helper()
		want := e.Dump(t, "/test/x/")
		labtest.Eventually(t, func() error {
			mu.Lock()
			defer mu.Unlock()
			if !maps.Equal(have, want) {
				return fmt.Errorf("the mirror has %d keys that are not the store's %d", len(have), len(want))
			}
			return nil
		})
	}
}

func awaitStore(t *testing.T, e *etcdtest.Etcd) {
	labtest.Eventually(t, func() error {
		_, err := e.Txn(t.Context(), nil, clientv3.OpPut(e.Keys.Config(), "{}"))
		return err
	})
}

func TestMirrorSurvivesRestartsAndWipes(t *testing.T) {
	e := etcdtest.Start(t, "{}")
	for batch := range 105 { // more than one page
		var ops []clientv3.Op
		for i := range 100 {
			ops = append(ops, clientv3.OpPut(fmt.Sprint("/test/x/", batch, "-", i), "1"))
		}
		_, err := e.Txn(t.Context(), nil, ops...)
		labtest.Check(t, err)
	}
	catchUp := mirror(t, e, etcdtest.Open(t, e.Settings))
	catchUp()
	for _, dir := range []string{e.Config.Dir, e.Config.Dir + "-wiped"} {
		e.Config.Dir = dir
		e.Restart(t)
		awaitStore(t, e)
		e.Put(t, "/test/x/after", dir)
		catchUp()
	}
}

func TestMirrorSurvivesCompaction(t *testing.T) {
	e := etcdtest.Start(t, "{}")
	client, err := e.Client()
	labtest.Check(t, err)
	ctx, cancel := context.WithCancel(labtest.Context(t))
	lists := 0
	// The history goes between the first listing and the watch that follows it.
	e.Mirror(ctx, store.Folder("/test/x/"), func(c store.Change) {
		if lists++; lists == 1 {
			e.Put(t, "/test/x/a", "1")
			_, err := client.Compact(ctx, e.Put(t, "/test/x/b", "1"))
			labtest.Check(t, err)
		} else if cancel(); !c.Full || len(c.Put) != 2 {
			t.Errorf("after the compaction: %+v, want both keys in full", c)
		}
	}, func(err error) { labtest.Check(t, err) })
	if lists != 2 {
		t.Errorf("%d listings, want 2", lists)
	}
}

func TestPassword(t *testing.T) {
	e := etcdtest.Start(t, "{}")
	client, err := e.Client()
	labtest.Check(t, err)
	_, added := client.UserAdd(t.Context(), "root", "sesame")
	_, granted := client.UserGrantRole(t.Context(), "root", "root")
	_, enabled := client.AuthEnable(t.Context())
	labtest.Check(t, errors.Join(added, granted, enabled))

	settings := e.Settings
	for password, want := range map[string]error{"": rpctypes.ErrUserEmpty, "wrong-secret": rpctypes.ErrAuthFailed} {
		settings.Username, settings.Password = map[bool]string{true: "root"}[password != ""], password
		_, _, err := etcdtest.Open(t, settings).List(t.Context(), store.Folder("/test/"))
		if labtest.Refused(t, err, "--etcd-password"); !errors.Is(err, want) || strings.Contains(err.Error(), "secret") {
			t.Errorf("with the password %q: %v", password, err)
		}
	}
	settings.Username, settings.Password = "root", "sesame"
	e.Store = etcdtest.Open(t, settings)
	catchUp := mirror(t, e, etcdtest.Open(t, settings))
	e.Put(t, "/test/x/a", "1")
	catchUp()
	// A restart makes every token invalid.
	e.Restart(t)
	awaitStore(t, e)
	e.Put(t, "/test/x/b", "1")
	catchUp()
}

func TestTLS(t *testing.T) {
	labtest.NeedNamespaces(t)
	const clientAuth = 2 // x509.ExtKeyUsageClientAuth
	identity, err := transport.SelfCert(zap.NewNop(), t.TempDir(), []string{"127.0.0.1:2379"}, 1, clientAuth)
	labtest.Check(t, err)

	e := etcdtest.Start(t, "{}")
	e.Config.TLS = transport.TLSInfo{CertFile: identity.CertFile, KeyFile: identity.KeyFile, TrustedCAFile: identity.CertFile, ClientCertAuth: true}
	e.Config.Listen = []url.URL{{Scheme: "https", Host: "127.0.0.1:2379"}}
	e.Restart(t)

	settings := store.Settings{Endpoints: []string{"https://127.0.0.1:2379"}, Prefix: "/test"}
	list := func() error {
		_, _, err := etcdtest.Open(t, settings).List(t.Context(), store.Folder("/test/"))
		return err
	}
	labtest.Refused(t, list(), "certificate")
	settings.CAFile = identity.CertFile
	labtest.Refused(t, list(), "etcd at https://127.0.0.1:2379")
	settings.CertFile, settings.KeyFile = identity.CertFile, identity.KeyFile
	labtest.Check(t, list())
}

func TestBadSettings(t *testing.T) {
	notPEM := filepath.Join(t.TempDir(), "file")
	labtest.Check(t, os.WriteFile(notPEM, []byte("text"), 0o600))
	good := []string{"http://192.0.2.1:2379"}
	for want, settings := range map[string]store.Settings{
		"is empty":              {},
		"is not a URL":          {Endpoints: []string{"192.0.2.1"}},
		"holds a user":          {Endpoints: []string{"http://root:secret@192.0.2.1:2379"}},
		"go together":           {Endpoints: good, Password: "secret"},
		"no PEM certificate":    {Endpoints: good, CAFile: notPEM},
		"certificate and its k": {Endpoints: good, CertFile: notPEM},
	} {
		_, err := store.Open(settings)
		if labtest.Refused(t, err, want); strings.Contains(err.Error(), "secret") {
			t.Errorf("the error holds the password: %v", err)
		}
	}
}

func TestAWatchThatBeginsAfterTheFirstTokenHasExpired(t *testing.T) {
	t.Parallel()
	e := etcdtest.Start(t, "{}")
	e.Config.TokenSeconds = 1
	e.Restart(t)
	awaitStore(t, e)
	client, err := e.Client()
	labtest.Check(t, err)
	_, added := client.UserAdd(t.Context(), "root", "sesame")
	_, granted := client.UserGrantRole(t.Context(), "root", "root")
	_, enabled := client.AuthEnable(t.Context())
	labtest.Check(t, errors.Join(added, granted, enabled))
	settings := e.Settings
	settings.Username, settings.Password = "root", "sesame"
	daemons := etcdtest.Open(t, settings)
	mirror(t, e, daemons)
	time.Sleep(3 * time.Second)

	e.Store = etcdtest.Open(t, settings)
	before := e.Put(t, "/test/late", "1") - 1
	_, _, err = daemons.List(t.Context(), store.Key("/test/late"))
	labtest.Check(t, err)
	heard := errors.New("heard")
	if err := daemons.Watch(labtest.Context(t), store.Key("/test/late"), before, func(store.Change) error { return heard }); !errors.Is(err, heard) {
		t.Errorf("the watch ended with: %v", err)
	}
}
