// Package etcdtest gives a test a real etcd that listens on a file, so that it needs no network.
package etcdtest

import (
	"net/url"
	"os"
	"path/filepath"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"twill/internal/control/etcdserver"
	"twill/internal/control/store"
)

// An Etcd is a store that ends with the test.
type Etcd struct {
	*store.Store
	Settings store.Settings
	Config   etcdserver.Config
	server   *etcdserver.Server
}

// Start returns a store that holds a network config.
func Start(t testing.TB, network string) *Etcd {
	t.Helper()
	// A test's own folder may be too long for the path of a socket.
	dir, err := os.MkdirTemp("", "etcd")
	if err != nil {
		t.Fatal(err)
	}
	socket := url.URL{Scheme: "unix", Path: filepath.Join(dir, "socket")}
	e := &Etcd{
		Settings: store.Settings{Endpoints: []string{socket.String()}, Prefix: "/test"},
		Config:   etcdserver.Config{Dir: filepath.Join(dir, "data"), Listen: []url.URL{socket}, Volatile: true},
	}
	e.Store = Open(t, e.Settings)
	e.Restart(t)
	t.Cleanup(func() {
		e.server.Stop()
		_ = os.RemoveAll(dir)
	})
	e.Put(t, e.Keys.Config(), network)
	return e
}

// Open returns a connection that ends with the test.
func Open(t testing.TB, settings store.Settings) *store.Store {
	t.Helper()
	s, err := store.Open(settings)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(s.Close)
	return s
}

// Restart starts the server anew, from Config.
func (e *Etcd) Restart(t testing.TB) {
	t.Helper()
	if e.server != nil {
		e.server.Stop()
	}
	var err error
	if e.server, err = etcdserver.Start(t.Context(), e.Config); err != nil {
		t.Fatal(err)
	}
}

// Put writes a key, and returns the revision.
func (e *Etcd) Put(t testing.TB, key, value string) int64 {
	t.Helper()
	response, err := e.Txn(t.Context(), nil, clientv3.OpPut(key, value))
	if err != nil {
		t.Fatal(err)
	}
	return response.Header.Revision
}

// Dump returns the keys that start with a name, and their values.
func (e *Etcd) Dump(t testing.TB, name string) map[string]string {
	t.Helper()
	response, err := e.Txn(t.Context(), nil, store.Folder(name).Get())
	if err != nil {
		t.Fatal(err)
	}
	values := map[string]string{}
	for _, kv := range response.Responses[0].GetResponseRange().Kvs {
		values[string(kv.Key)] = string(kv.Value)
	}
	return values
}
