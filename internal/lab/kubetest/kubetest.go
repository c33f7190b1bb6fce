// Package kubetest is an API server in memory. It has no socket, so it works under testing/synctest.
package kubetest

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"path"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/client-go/rest"

	"twill/internal/control/kubeapi"
)

const (
	definitions = "customresourcedefinitions"
	// clusterPolicies are served only while there is a definition.
	clusterPolicies = "clusternetworkpolicies"
)

// kinds holds the kind and API version of each resource that is served.
var kinds = map[string][2]string{
	"nodes":           {"Node", "v1"},
	"services":        {"Service", "v1"},
	"endpointslices":  {"EndpointSlice", "discovery.k8s.io/v1"},
	"pods":            {"Pod", "v1"},
	"namespaces":      {"Namespace", "v1"},
	"events":          {"Event", "v1"},
	"networkpolicies": {"NetworkPolicy", "networking.k8s.io/v1"},
	definitions:       {"CustomResourceDefinition", "apiextensions.k8s.io/v1"},
	clusterPolicies:   {"ClusterNetworkPolicy", "policy.networking.k8s.io/v1alpha2"},
}

// A Server lists and watches objects, patches Nodes and counts Events. A kubeapi.Custom must state its kind.
type Server struct {
	Client *kubeapi.Client

	mu      sync.Mutex
	objects map[string]map[string]json.RawMessage
	// history holds each change. The first has the resource version 2, and those up to expired are forgotten.
	history []event
	expired int
	// failure, unless it is nil, is the fate of every request.
	failure   error
	forbidden []string
	counts    map[string]int
	// changed is closed, and replaced, after each change.
	changed chan struct{}
}

type event struct {
	resource string
	Type     string          `json:"type"`
	Object   json.RawMessage `json:"object"`
}

// silence removes client-go's error handlers, which pace themselves by a time from outside the test's clock.
var silence = sync.OnceFunc(func() { utilruntime.ErrorHandlers = nil })

// New returns a server that holds nothing.
func New(t testing.TB) *Server {
	silence()
	s := &Server{objects: map[string]map[string]json.RawMessage{}, counts: map[string]int{}, changed: make(chan struct{})}
	for resource := range kinds {
		s.objects[resource] = map[string]json.RawMessage{}
	}
	var err error
	if s.Client, err = kubeapi.New(&rest.Config{Host: "http://api.invalid", Transport: s}); err != nil {
		t.Fatal(err)
	}
	return s
}

func (s *Server) edit(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
	s.announce()
}

func (s *Server) announce() {
	close(s.changed)
	s.changed = make(chan struct{})
}

// Put creates or replaces an object.
func (s *Server) Put(o kubeapi.Object) { s.edit(func() { s.record("MODIFIED", o) }) }

// Delete removes an object.
func (s *Server) Delete(o kubeapi.Object) { s.edit(func() { s.record("DELETED", o) }) }

// SetAway ends every watch and refuses every request, or ends that.
func (s *Server) SetAway(away bool) {
	if away {
		s.Fail(errors.New("the server is away"))
	} else {
		s.Fail(nil)
	}
}

// Fail ends every watch and has every request fail with an error, or with nil ends that.
func (s *Server) Fail(err error) { s.edit(func() { s.failure = err }) }

// Forbid refuses new requests for some resources, and for no others.
func (s *Server) Forbid(resources ...string) { s.edit(func() { s.forbidden = resources }) }

// Expire forgets the changes so far, so that a watch that has missed one must list again.
func (s *Server) Expire() { s.edit(func() { s.expired = len(s.history) }) }

// Count returns how many requests of a kind were served, such as "list nodes" or "patch nodes".
func (s *Server) Count(request string) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.counts[request]
}

// Node returns a Node as it is stored.
func (s *Server) Node(name string) (n *corev1.Node) {
	s.mu.Lock()
	defer s.mu.Unlock()
	_ = json.Unmarshal(s.objects["nodes"]["/"+name], &n) // One that is missing is nil.
	return n
}

func (s *Server) record(change string, o kubeapi.Object) {
	kind := cmp.Or(o.GetObjectKind().GroupVersionKind().Kind, reflect.TypeOf(o).Elem().Name())
	resource := strings.Replace(strings.ToLower(kind)+"s", "policys", "policies", 1)
	o.SetResourceVersion(strconv.Itoa(len(s.history) + 2))
	text, _ := json.Marshal(o) // The API's types always can be.
	text = fmt.Appendf(nil, `{"kind":%q,"apiVersion":%q,%s`, kinds[resource][0], kinds[resource][1], text[1:])
	s.history = append(s.history, event{resource, change, text})
	key := o.GetNamespace() + "/" + o.GetName()
	s.objects[resource][key] = text
	if change == "DELETED" {
		delete(s.objects[resource], key)
	}
}

const failure = `{"kind":"Status","apiVersion":"v1","status":"Failure","code":%d,"reason":%q}`

// RoundTrip serves one request.
func (s *Server) RoundTrip(r *http.Request) (*http.Response, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	resource, query := path.Base(r.URL.Path), r.URL.Query()
	switch {
	case s.failure != nil:
		return nil, s.failure
	case r.Method == http.MethodPatch:
		return s.patchNode(path.Base(path.Dir(r.URL.Path)), r.Body)
	case r.Method == http.MethodPost:
		s.counts["create "+resource]++
		return respond(http.StatusCreated, "{}"), nil
	case slices.Contains(s.forbidden, resource):
		return respond(http.StatusForbidden, failure, http.StatusForbidden, "Forbidden"), nil
	case !s.serves(resource):
		s.counts["miss "+resource]++
		return respond(http.StatusNotFound, failure, http.StatusNotFound, "NotFound"), nil
	case query.Has("sendInitialEvents"):
		return respond(http.StatusUnprocessableEntity, failure, http.StatusUnprocessableEntity, "Invalid"), nil
	case query.Has("watch"):
		version, _ := strconv.Atoi(query.Get("resourceVersion"))
		if version-1 < s.expired {
			return respond(http.StatusOK, `{"type":"ERROR","object":`+failure+`}`, http.StatusGone, "Expired"), nil
		}
		response := respond(http.StatusOK, "")
		reader, writer := io.Pipe()
		response.Body = reader
		go s.stream(r.Context(), writer, resource, version-1)
		return response, nil
	}
	s.counts["list "+resource]++
	keys, next := slices.Sorted(maps.Keys(s.objects[resource])), ""
	first, _ := slices.BinarySearch(keys, query.Get("continue"))
	keys = keys[first:]
	// As from a real server's cache, any version at all comes whole.
	if limit, _ := strconv.Atoi(query.Get("limit")); limit > 0 && limit < len(keys) && query.Get("resourceVersion") != "0" {
		keys, next = keys[:limit], keys[limit]
	}
	var page []json.RawMessage
	for _, key := range keys {
		page = append(page, s.objects[resource][key])
	}
	items, err := json.Marshal(page)
	const list = `{"kind":"%sList","apiVersion":%q,"metadata":{"resourceVersion":"%d","continue":%q},"items":%s}`
	return respond(http.StatusOK, list, kinds[resource][0], kinds[resource][1], len(s.history)+1, next, items), err
}

func (s *Server) serves(resource string) bool {
	return s.objects[resource] != nil && (resource != clusterPolicies || len(s.objects[definitions]) > 0)
}

func respond(status int, format string, args ...any) *http.Response {
	w := httptest.NewRecorder()
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_, _ = fmt.Fprintf(w, format, args...) // A recorder takes all.
	return w.Result()
}

func (s *Server) patchNode(name string, body io.Reader) (*http.Response, error) {
	// Decoding over the stored Node merges the annotations, and replaces the conditions.
	n := new(corev1.Node)
	if err := cmp.Or(json.Unmarshal(s.objects["nodes"]["/"+name], n), json.NewDecoder(body).Decode(n)); err != nil {
		return nil, err
	}
	s.counts["patch nodes"]++
	s.record("MODIFIED", n)
	s.announce()
	return respond(http.StatusOK, "%s", s.objects["nodes"]["/"+name]), nil
}

func (s *Server) stream(ctx context.Context, w io.WriteCloser, resource string, next int) {
	defer w.Close()
	for ctx.Err() == nil {
		s.mu.Lock()
		events, away, changed := s.history[next:], s.failure != nil || !s.serves(resource), s.changed
		s.mu.Unlock()
		if away {
			return
		}
		for _, e := range events {
			if e.resource == resource && json.NewEncoder(w).Encode(e) != nil {
				return
			}
		}
		next += len(events)
		select {
		case <-ctx.Done():
		case <-changed:
		}
	}
}
