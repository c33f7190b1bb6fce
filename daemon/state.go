package daemon

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"twill/backend"
	"twill/internal/control/cluster"
	"twill/internal/control/store"
	"twill/internal/node/identity"
	"twill/internal/node/layout"
	"twill/internal/node/statefile"
	"twill/internal/reconcile/repair"
	"twill/subnet"
)

// The files in the state folder that are the daemon's own.
const (
	lockFile    = "lock"
	networkFile = "network.json"
)

var savedFormat = statefile.Format[savedState]{Version: 1}

// savedState is what a node needs to come up while the store is down, and to be reset.
type savedState struct {
	Network       json.RawMessage `json:"network,omitempty"`
	ServiceRanges []netip.Prefix  `json:"serviceRanges,omitempty"`
	// Kubernetes says that the lease came from there, and Zone is what the Node had.
	Kubernetes bool         `json:"kubernetes,omitempty"`
	Zone       string       `json:"zone,omitempty"`
	Inherited  inheritance  `json:"inherited,omitzero"`
	Lease      subnet.Lease `json:"lease"`
	// Lost says that the store has since given the lease's subnet to another node.
	Lost    bool           `json:"lost,omitempty"`
	Peers   []subnet.Lease `json:"peers,omitempty"`
	Uplinks []netip.Addr   `json:"uplinks,omitempty"`
	Tunnels []string       `json:"tunnels,omitempty"`
	// NoOffload holds the tunnels on which the checksum offload was found turned off.
	NoOffload map[string]bool `json:"noOffload,omitempty"`
	// Files is what was put in the folders of particular runtimes.
	Files []string `json:"files,omitempty"`
	// Store has no password.
	Store store.Settings `json:"store,omitzero"`
}

func (s *savedState) setLease(l subnet.Lease, underlay backend.Underlay, settings store.Settings) {
	settings.Password = ""
	s.Lease, s.Lost, s.Store, s.Uplinks = l, false, settings, nil
	for _, uplink := range underlay {
		s.Uplinks = append(s.Uplinks, uplink.Addr)
	}
	slices.SortFunc(s.Uplinks, netip.Addr.Compare)
}

// served reports whether a daemon has served here. Devices and files have flannel's names, and are
// ours only then.
func (s savedState) served() bool { return len(s.Lease.Blocks) > 0 }

// peekState reads the saved state of a daemon that may be running. What cannot be read is empty.
func peekState(p layout.Paths) savedState {
	saved, _ := savedFormat.Load(filepath.Join(p.StateDir, networkFile))
	return saved
}

// SavedNetwork returns the text of the network config that the node last had, or nil.
func SavedNetwork(p layout.Paths) []byte { return peekState(p).Network }

// SavedStore returns how the node last reached etcd, and whether that is enough to reach it now: a
// password is never saved.
func SavedStore(p layout.Paths) (store.Settings, bool) {
	if credential, err := cluster.LoadCredential(p.StateDir); err == nil {
		return credential.Store(), true
	}
	saved := peekState(p)
	return saved.Store, saved.served() && !saved.Kubernetes && saved.Store.Username == ""
}

// setOffload replaces the map, which copies of the state share.
func (s *savedState) setOffload(tunnel string, on bool) {
	off := map[string]bool{tunnel: true}
	if maps.Copy(off, s.NoOffload); on {
		delete(off, tunnel)
	}
	s.NoOffload = off
}

func (s *savedState) setTunnels(network subnet.Config) { s.Tunnels = layout.Tunnels(network) }

// state is a node's state folder, locked against other daemons. It is safe for concurrent use.
type state struct {
	dir  string
	lock *os.File
	id   subnet.NodeID

	mu    sync.Mutex
	saved savedState
	// stamps is nil while the files are not known to hold that.
	stamps statefile.Stamps
}

// openState gives a node its identity if it has none.
func openState(p layout.Paths) (*state, error) {
	s, err := lockState(p)
	if err != nil {
		return nil, err
	}
	if s.id, err = identity.Ensure(s.dir, ""); err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}

func lockState(p layout.Paths) (_ *state, err error) {
	s := &state{dir: p.StateDir}
	if err = os.MkdirAll(s.dir, 0o700); err == nil {
		s.lock, err = os.OpenFile(filepath.Join(s.dir, lockFile), os.O_CREATE|os.O_RDONLY, 0o600)
	}
	if err != nil {
		return nil, fmt.Errorf("open the state folder: %w; run as root, or choose another with --state-dir", err)
	}
	if err = unix.Flock(int(s.lock.Fd()), unix.LOCK_EX|unix.LOCK_NB); errors.Is(err, unix.EWOULDBLOCK) {
		err = fmt.Errorf("a twill daemon is running with the state folder %s; stop it first", s.dir)
	} else if err == nil {
		err = s.load()
	}
	if err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}

func (s *state) load() (err error) {
	statefile.RemoveUnfinished(s.dir)
	// All but the identity can be had from the store again, unless it is a later release's to keep.
	if s.saved, err = savedFormat.Load(filepath.Join(s.dir, networkFile)); errors.Is(err, statefile.ErrNewer) {
		return err
	} else if err != nil {
		s.saved = savedState{}
	}
	// The lease has a copy of an identity whose own file is damaged.
	if s.id, err = identity.Load(s.dir); err != nil && !errors.Is(err, statefile.ErrNewer) && s.saved.Lease.ID != "" {
		s.id, err = s.saved.Lease.ID, identity.Save(s.dir, s.saved.Lease.ID)
	}
	return err
}

func (s *state) close() { _ = s.lock.Close() }

func (s *state) get() savedState {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.saved
}

// update changes the saved state. A full disk is reported, and does not stop the node.
func (s *state) update(h *health, edit func(*savedState)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	edit(&s.saved)
	s.saveLocked(h)
}

func (s *state) saveLocked(h *health) {
	path := filepath.Join(s.dir, networkFile)
	err := errors.Join(savedFormat.Save(path, s.saved), identity.Save(s.dir, s.id))
	if s.stamps = nil; err == nil {
		s.stamps = statefile.Stamp(path, identity.Path(s.dir))
	} else if errors.Is(err, unix.ENOSPC) {
		err = fmt.Errorf("save the node's state in %s: %w; make room there", s.dir, unix.ENOSPC)
	}
	h.set(partState, err)
}

// keep saves again after a failure, or if someone else has changed the files.
func (s *state) keep(h *health, witness repair.Witness) {
	s.mu.Lock()
	defer s.mu.Unlock()
	changed := s.stamps.Changed()
	for _, path := range changed {
		witness(repair.File, path)
	}
	if s.stamps == nil || len(changed) > 0 {
		s.saveLocked(h)
	}
}
