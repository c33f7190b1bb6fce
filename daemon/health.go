package daemon

import (
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"twill/internal/node/localapi"
	"twill/internal/reconcile/wake"
)

// A part is something of the node that can be well or unwell.
type part string

// These keep the node from being ready.
const (
	partNode      part = "node"
	partLease     part = "lease"
	partBackend   part = "backend"
	partForwarder part = "forwarder"
	partServices  part = "services"
	partFiles     part = "files"
)

// These do not, since the data plane goes on without them.
const (
	partStore       part = "store"
	partRenewal     part = "renewal"
	partLeases      part = "leases"
	partPeers       part = "peers"
	partUplink      part = "uplink"
	partEvents      part = "events"
	partState       part = "state"
	partSysctls     part = "sysctls"
	partPorts       part = "ports"
	partRepairs     part = "repairs"
	partLostFiles   part = "cni-files"
	partServers     part = "servers"
	partCertificate part = "certificate"
	partEndpoints   part = "endpoints"
	partNames       part = "names"
	partCatalog     part = "catalog"
	partAdoption    part = "adoption"
	partRivals      part = "kube-proxy"
	// This is followed by a family.
	partProbes part = "probes-"
	// These are named for their flags.
	partProxyHealth part = "healthz-bind-address"
	partProxyMode   part = "metrics-bind-address"
	partRuntimes    part = "runtimes"
)

// blockers returns the parts that keep the node from being ready, causes before their effects.
func blockers() []part {
	return []part{partLease, partNode, partBackend, partForwarder, partServices, partFiles}
}

// health is the last word of each part. It is safe for concurrent use.
type health struct {
	log *slog.Logger
	// changed is raised whenever a part's word does.
	changed wake.Signal

	mu sync.Mutex
	// words holds the problem of each part that has spoken, or "" for none.
	words map[part]string
	// since is when each part last changed its word.
	since map[part]time.Time
}

func newHealth(log *slog.Logger) *health {
	return &health{log: log, changed: wake.New(), words: map[part]string{}, since: map[part]time.Time{}}
}

// set records a part's word, and logs it if it is news.
func (h *health) set(p part, err error) {
	word := ""
	if err != nil {
		word = err.Error()
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	old, spoken := h.words[p]
	switch {
	case spoken && word == old:
		return
	case word != "":
		h.log.Warn("problem", "part", p, "error", word)
	case old != "":
		h.log.Info("recovered", "part", p)
	}
	h.words[p], h.since[p] = word, time.Now()
	h.changed.Raise()
}

func (h *health) failing(p part) bool { return h.failingFor(p, 0) }

// failingFor reports whether a part has been failing in one way for at least some time.
func (h *health) failingFor(p part, d time.Duration) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.words[p] != "" && time.Since(h.since[p]) >= d
}

// endSession forgets all but what outlasts a session.
func (h *health) endSession() {
	h.mu.Lock()
	defer h.mu.Unlock()
	maps.DeleteFunc(h.words, func(p part, word string) bool {
		return !slices.Contains([]part{partStore, partState, partServers, partCertificate, partProxyHealth, partProxyMode}, p) && (p != partNode || word == "")
	})
}

// unready returns why pods cannot start, or nil. A part may be left out of account.
func (h *health) unready(except ...part) *localapi.Error {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, p := range blockers() {
		if h.words[p] != "" && !slices.Contains(except, p) {
			return &localapi.Error{Reason: h.words[p]}
		}
	}
	for _, step := range []struct {
		part part
		task string
	}{
		{partNode, "getting a subnet"}, {partBackend, "setting up the routes to its peers"},
		{partServices, "loading the services"}, {partFiles, "installing the CNI plugin"},
	} {
		if _, spoken := h.words[step.part]; !spoken && !slices.Contains(except, step.part) {
			return &localapi.Error{Reason: "the daemon is " + step.task, Starting: true}
		}
	}
	return nil
}

// problems lists what is wrong, with each message once.
func (h *health) problems() []localapi.Problem {
	h.mu.Lock()
	defer h.mu.Unlock()
	all, said := []localapi.Problem{}, map[string]bool{"": true}
	for _, p := range slices.Concat(blockers(), []part{partStore}, slices.Sorted(maps.Keys(h.words))) {
		if word := h.words[p]; !said[word] {
			said[word] = true
			all = append(all, localapi.Problem{Part: string(p), Message: word, Blocking: slices.Contains(blockers(), p)})
		}
	}
	return all
}
