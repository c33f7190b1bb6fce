package source

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"net/netip"
	"path/filepath"
	"slices"
	"sync/atomic"
	"time"

	"twill/internal/node/layout"
	"twill/internal/node/state"
	"twill/internal/node/statefile"
	"twill/internal/policy"
	"twill/internal/policy/document"
	"twill/internal/policy/etcd"
	"twill/internal/reconcile/health"
	"twill/internal/reconcile/loop"
	"twill/internal/reconcile/publish"
	"twill/internal/reconcile/repair"
)

var (
	policiesFormat  = statefile.Format[savedPolicies]{Version: 1}
	inventoryFormat = statefile.Format[savedInventory]{Version: 1}
)

type savedPolicies struct {
	Policies []document.Document `json:"policies"`
}

type savedInventory struct {
	// Pods is by node id and veth.
	Pods       map[string]map[string]etcd.Pod `json:"pods"`
	Namespaces map[string]map[string]string   `json:"namespaces"`
	Nodes      map[string]savedNode           `json:"nodes"`
}

type savedNode struct {
	Labels map[string]string `json:"labels,omitempty"`
	Addrs  []netip.Addr      `json:"addresses"`
}

// loadPolicies finds none in a missing file.
func loadPolicies(p layout.Paths) (map[policy.ID]document.Document, error) {
	saved, err := policiesFormat.Load(p.SavedPolicies())
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	documents := map[policy.ID]document.Document{}
	for _, d := range saved.Policies {
		if !d.Whole() {
			return nil, fmt.Errorf("read %s: policy %q lacks the spec of its kind", p.SavedPolicies(), d.ID())
		}
		documents[d.ID()] = d
	}
	return documents, nil
}

// A policySaver keeps the policies and the inventory in the state folder, so that pods can start under them while etcd
// is down. While there is no policy, there are no files.
type policySaver struct {
	log       *slog.Logger
	paths     layout.Paths
	documents *publish.Map[policy.ID, json.RawMessage]
	inventory *policy.Inventory

	policyFile, inventoryFile *savedFile
}

func newPolicySaver(env *loop.Env, p layout.Paths, documents *publish.Map[policy.ID, json.RawMessage], i *policy.Inventory) *policySaver {
	s := &policySaver{log: env.Log, paths: p, documents: documents, inventory: i}
	// A node that forgot a new policy would start pods open, so that file does not wait as the other does.
	s.policyFile = newSavedFile(env, p.SavedPolicies(), s.savePolicies, loop.Options{
		Name:     "saved-policies",
		Inputs:   []publish.Source{documents},
		Throttle: 10,
	})
	s.inventoryFile = newSavedFile(env, p.SavedInventory(), s.saveInventory, loop.Options{
		Name:     "saved-inventory",
		Inputs:   []publish.Source{documents, &i.Pods.Map, &i.Namespaces.Map, &i.Nodes.Map},
		Spacing:  time.Second,
		Throttle: 50,
	})
	return s
}

func (s *policySaver) Run(ctx context.Context) error {
	return loop.RunAll(ctx, s.policyFile.Run, s.inventoryFile.Run)
}

func (s *policySaver) savePolicies(path string) error {
	if s.documents.Extent() != publish.Complete {
		return loop.ErrWaiting
	}
	all := s.documents.All()
	if len(all) == 0 {
		return removeUnlessNewer(policiesFormat, path)
	}
	var ordered []json.RawMessage
	for _, id := range slices.SortedFunc(maps.Keys(all), policy.ID.Compare) {
		ordered = append(ordered, all[id])
	}
	return policiesFormat.SaveFields(path, func(w *bufio.Writer) error { return writeField(w, "", "policies", ordered) })
}

func (s *policySaver) saveInventory(path string) error {
	if s.documents.Extent() == publish.Complete && s.documents.Len() == 0 {
		return removeUnlessNewer(inventoryFormat, path)
	}
	i := s.inventory
	if min(i.Pods.Extent(), i.Namespaces.Extent(), i.Nodes.Extent()) != publish.Complete {
		return loop.ErrWaiting
	}
	namespaces, nodes := map[string]map[string]string{}, map[string]savedNode{}
	for name, labels := range i.Namespaces.All() {
		namespaces[name] = labels.Map()
	}
	for key, node := range i.Nodes.All() {
		nodes[key] = savedNode{Labels: node.Labels.Map(), Addrs: node.Addrs}
	}
	return inventoryFormat.SaveFields(path, func(w *bufio.Writer) error {
		return errors.Join(writeField(w, "", "namespaces", namespaces), writeField(w, ",", "nodes", nodes), writePods(w, i.Pods.All()))
	})
}

// writePods encodes one node's at a time. All at once would take as much memory as the rest of the daemon.
func writePods(w *bufio.Writer, pods map[policy.ID]*policy.Pod) error {
	veths := map[string][]string{}
	for key := range pods {
		veths[key.Namespace] = append(veths[key.Namespace], key.Name)
	}
	_, err := w.WriteString(`,"pods":{`)
	separator := ""
	for _, node := range slices.Sorted(maps.Keys(veths)) {
		ofNode := map[string]etcd.Pod{}
		for _, veth := range veths[node] {
			pod := pods[policy.ID{Namespace: node, Name: veth}]
			ofNode[veth] = etcd.Pod{Name: pod.Name, Addrs: pod.Addrs, Labels: pod.Labels.Map(), Created: pod.Created}
		}
		err, separator = cmp.Or(err, writeField(w, separator, node, ofNode)), ","
	}
	return cmp.Or(err, w.WriteByte('}'))
}

func writeField[T any](w *bufio.Writer, separator, name string, value T) error {
	object, err := json.Marshal(map[string]T{name: value})
	if err == nil {
		_, err = fmt.Fprintf(w, "%s%s", separator, object[1:len(object)-1])
	}
	return err
}

func removeUnlessNewer[T any](format statefile.Format[T], path string) error {
	if _, err := format.Load(path); errors.Is(err, statefile.ErrNewer) {
		return err
	}
	return statefile.Remove(path)
}

func (s *policySaver) recallPolicies(to *policy.Policies) {
	if to.Extent() != publish.Unknown {
		return
	}
	// A node that has no policy has no file.
	documents, err := loadPolicies(s.paths)
	if !errors.Is(err, fs.ErrNotExist) && !s.policyFile.readable(err) {
		return
	}
	policies := map[policy.ID]*policy.Policy{}
	for id, d := range documents {
		policies[id], _ = d.Policy() // The watch reports mistakes.
	}
	if len(policies) > 0 {
		s.log.Info("using the saved policies until the store answers", "policies", len(policies))
	}
	to.Recall(policies)
}

// recallInventory takes a missing file for a lost one if the policies were saved. With no pods and no labels in its
// place, a rule that denies some would match none.
func (s *policySaver) recallInventory(policiesWereSaved bool) {
	i := s.inventory
	if min(i.Pods.Extent(), i.Namespaces.Extent(), i.Nodes.Extent()) != publish.Unknown {
		return
	}
	saved, err := inventoryFormat.Load(s.paths.SavedInventory())
	if policiesWereSaved && errors.Is(err, fs.ErrNotExist) {
		err = fmt.Errorf("%s is missing", s.paths.SavedInventory())
	}
	if !s.inventoryFile.readable(err) {
		return
	}
	pods, namespaces, nodes := map[policy.ID]*policy.Pod{}, map[string]policy.Labels{}, map[string]*policy.Node{}
	for node, ofNode := range saved.Pods {
		for veth, pod := range ofNode {
			pods[policy.ID{Namespace: node, Name: veth}], _ = pod.Model() // The pod's own node reports a bad label.
		}
	}
	for name, labels := range saved.Namespaces {
		namespaces[name] = policy.LabelsOf(labels)
	}
	for key, node := range saved.Nodes {
		nodes[key] = &policy.Node{Labels: policy.LabelsOf(node.Labels), Addrs: node.Addrs}
	}
	i.Namespaces.Recall(namespaces)
	i.Nodes.Recall(nodes)
	i.Pods.Recall(pods)
}

// A savedFile is written when its inputs change, and again when someone else changes it.
type savedFile struct {
	path  string
	write func(path string) error
	loop  *loop.Loop
	// damage reports a file that was needed and cannot be read.
	damage *health.Part

	// unsaved says that the file lacks a change, and stamps describes it as it was last written.
	unsaved atomic.Bool
	stamps  statefile.Stamps
}

func newSavedFile(env *loop.Env, path string, write func(string) error, o loop.Options) *savedFile {
	f := &savedFile{path: path, write: write, damage: env.Health.Warning("state")}
	for _, input := range o.Inputs {
		input.Notify(func() { f.unsaved.Store(true) })
	}
	o.Part, o.Every, o.Repairs = env.Health.Warning("state"), 2*time.Second, true
	o.Sync = func(context.Context) error { return f.save(f.loop.Witness) }
	f.loop = env.New(o)
	return f
}

// Run works until the context ends, and then saves what is left.
func (f *savedFile) Run(ctx context.Context) error {
	err := f.loop.Run(ctx)
	_ = f.save(nil) // No one is left to tell.
	return err
}

func (f *savedFile) save(witness repair.Witness) error {
	if !f.unsaved.Swap(false) && (len(f.stamps.Changed()) == 0 || !witness.Allows(repair.File, f.path)) {
		return nil
	}
	err := f.write(f.path)
	f.stamps = nil
	if statefile.Exists(f.path) {
		f.stamps = statefile.Stamp(f.path)
	}
	if err == nil {
		f.damage.Set(nil)
		return nil
	}
	f.unsaved.Store(true)
	if errors.Is(err, loop.ErrWaiting) {
		return err
	}
	return fmt.Errorf("network policy cannot be saved: %w", state.Explain(filepath.Dir(f.path), err))
}

// readable takes the error of reading the file.
func (f *savedFile) readable(err error) bool {
	if err == nil {
		return true
	}
	f.damage.Set(fmt.Errorf("the saved network policy cannot be read: %w; no pod can start until the store answers, "+
		"and those that run are open if the kernel has lost its rules, which `twill doctor` tells", err))
	return false
}
