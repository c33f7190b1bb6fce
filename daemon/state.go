package daemon

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"twill/backend"
	"twill/internal/layout"
	"twill/internal/statefile"
	"twill/internal/store"
	"twill/subnet"
)

// The files in the state folder that are the daemon's own.
const (
	lockFile     = "lock"
	identityFile = "identity.json"
	networkFile  = "network.json"
)

var (
	identityFormat = statefile.Format[identity]{Version: 1}
	savedFormat    = statefile.Format[savedState]{Version: 1}
)

type identity struct {
	ID subnet.NodeID `json:"id"`
}

// savedState is what a node needs to come up while the store is down, and to be reset.
type savedState struct {
	Network json.RawMessage `json:"network,omitempty"`
	Lease   subnet.Lease    `json:"lease"`
	Peers   []subnet.Lease  `json:"peers,omitempty"`
	Uplinks []netip.Addr    `json:"uplinks,omitempty"`
	Tunnels []string        `json:"tunnels,omitempty"`
	// Store has no password.
	Store store.Settings `json:"store,omitzero"`
}

func (s *savedState) setLease(l subnet.Lease, underlay backend.Underlay, settings store.Settings) {
	settings.Password = ""
	s.Lease, s.Store, s.Uplinks = l, settings, nil
	for _, uplink := range underlay {
		s.Uplinks = append(s.Uplinks, uplink.Addr)
	}
	slices.SortFunc(s.Uplinks, netip.Addr.Compare)
}

func (s *savedState) setTunnels(network subnet.Config) { s.Tunnels = layout.Tunnels(network) }

// state is a node's state folder, locked against other daemons. It is safe for concurrent use.
type state struct {
	dir  string
	lock *os.File
	id   subnet.NodeID

	mu    sync.Mutex
	saved savedState
}

// openState gives a node its identity if it has none.
func openState(p layout.Paths) (*state, error) {
	s, err := lockState(p)
	if err != nil || s.id != "" {
		return s, err
	}
	s.id = subnet.NodeID(strings.ToLower(rand.Text()))
	if err := identityFormat.Save(filepath.Join(s.dir, identityFile), identity{s.id}); err != nil {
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

func (s *state) load() error {
	statefile.RemoveUnfinished(s.dir)
	who, err := identityFormat.Load(filepath.Join(s.dir, identityFile))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%w; restore the file, or delete it to join as a new node", err)
	}
	s.id = who.ID
	// All else can be had from the store again, unless it is a later release's to keep.
	if s.saved, err = savedFormat.Load(filepath.Join(s.dir, networkFile)); errors.Is(err, statefile.ErrNewer) {
		return err
	} else if err != nil {
		s.saved = savedState{}
	}
	return nil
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
	h.set(partState, savedFormat.Save(filepath.Join(s.dir, networkFile), s.saved))
}
