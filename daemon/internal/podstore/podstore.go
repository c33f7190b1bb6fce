// Package podstore is the daemon's one reader of the records that the CNI plugin keeps of the node's pods.
package podstore

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"sync"
	"time"

	"twill/daemon/internal/links"
	"twill/internal/linux/kernel"
	"twill/internal/node/pods"
	"twill/internal/node/statefile"
	"twill/internal/reconcile/health"
	"twill/internal/reconcile/loop"
	"twill/internal/reconcile/publish"
	"twill/internal/reconcile/repair"
)

// A Folder is a pods.Folder.
type Folder interface {
	Path(veth string) string
	Load(veth string) (pods.Record, error)
	Restore(pods.Record) error
	Recorded() ([]string, error)
	Existing(veths []string) (alive, dead []string, err error)
}

// A Store publishes the running pods. A pod ends when its link does, and never because a read failed.
type Store struct {
	folder  Folder
	repairs *repair.Keeper
	part    *health.Part
	loop    *loop.Loop
	pods    publish.MapVar[string, pods.Record]

	// mu guards touched, the pods that have had an event since the last pass.
	mu      sync.Mutex
	touched map[string]struct{}

	// All below belongs to the loop. stamps describes each record that was read, as it was just before.
	stamps     map[string]statefile.Stamps
	unreadable map[string]error
	// listed says that the folder has been listed once, and listing is why the last try failed.
	listed  bool
	listing error
}

// New returns one that has no pods until it is run.
func New(env *loop.Env, folder Folder, events *links.Events) *Store {
	s := &Store{
		folder:     folder,
		repairs:    env.Repairs,
		part:       env.Health.Warning("pods"),
		touched:    map[string]struct{}{},
		stamps:     map[string]statefile.Stamps{},
		unreadable: map[string]error{},
	}
	s.loop = env.New(loop.Options{Name: "pods", Update: s.update, Sync: s.sync, Every: 2 * time.Second, Stretch: 1000})
	events.Subscribe(func(e kernel.Event) {
		if e.Subject == kernel.Anything {
			s.loop.Recheck()
		}
		if e.Subject == kernel.PodLink {
			s.touch(e.Link)
			// An ADD is over by then, and has not had to share a processor with all that follows from it.
			s.loop.WakeIn(links.Settle)
		}
	})
	return s
}

// Pods holds the records by their veths. That of a pod whose record has never been read is empty, and the map is
// then partial.
func (s *Store) Pods() *publish.Map[string, pods.Record] { return &s.pods.Map }

// Run works until the context ends.
func (s *Store) Run(ctx context.Context) error { return s.loop.Run(ctx) }

// everyPod stands for all in touched.
const everyPod = ""

// Refresh returns once Pods shows one pod as it now is.
func (s *Store) Refresh(ctx context.Context, veth string) error {
	s.touch(veth)
	return s.loop.Flush(ctx)
}

// RefreshAll is Refresh for every pod.
func (s *Store) RefreshAll(ctx context.Context) error { return s.Refresh(ctx, everyPod) }

func (s *Store) touch(veth string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.touched[veth] = struct{}{}
}

func (s *Store) update(context.Context) (loop.Outcome, error) {
	s.mu.Lock()
	touched := s.touched
	s.touched = map[string]struct{}{}
	s.mu.Unlock()
	if _, all := touched[everyPod]; all || !s.listed {
		return loop.NeedsSync, nil
	}
	return loop.Applied, s.read(slices.Collect(maps.Keys(touched)))
}

func (s *Store) sync(context.Context) error {
	veths, err := s.folder.Recorded()
	listedBefore := s.listed
	s.listed = s.listed || err == nil
	s.listing = nil
	if err != nil {
		s.listing = fmt.Errorf("the pods' records cannot be listed: %w; the pods that are known stay as they are", err)
	}
	veths = slices.AppendSeq(veths, maps.Keys(s.pods.All()))
	slices.Sort(veths)
	if err := s.read(slices.Compact(veths)); err != nil {
		s.listed = listedBefore // The pods of this listing were not taken in.
		return err
	}
	return nil
}

// read follows some pods, and reads only the records that have changed.
func (s *Store) read(veths []string) error {
	alive, dead, err := s.folder.Existing(veths)
	if err != nil {
		s.part.Set(err)
		return err
	}
	change := publish.Change[string, pods.Record]{Put: map[string]pods.Record{}, Deleted: dead}
	for _, veth := range dead {
		delete(s.stamps, veth)
		delete(s.unreadable, veth)
	}
	for _, veth := range alive {
		if stamp, read := s.stamps[veth]; read && len(stamp.Changed()) == 0 {
			continue
		}
		if record, isPod := s.load(veth); isPod {
			change.Put[veth] = record
		}
	}
	change.Extent = s.extent()
	s.pods.Apply(change)
	problems := []error{s.listing}
	for _, veth := range slices.Sorted(maps.Keys(s.unreadable)) {
		problems = append(problems, s.unreadable[veth])
	}
	s.part.Set(errors.Join(problems...))
	return nil
}

// load returns a pod's record or, if that cannot be read, its last good version.
func (s *Store) load(veth string) (_ pods.Record, isPod bool) {
	stamp := statefile.Stamp(s.folder.Path(veth))
	record, err := s.folder.Load(veth)
	if err == nil {
		s.stamps[veth] = stamp
		delete(s.unreadable, veth)
		return record, true
	}
	delete(s.stamps, veth)
	lastGood, known := s.pods.Get(veth)
	if !known && (errors.Is(err, fs.ErrNotExist) || s.listing != nil) {
		return lastGood, false // The link is not one that the plugin made, for all that is known.
	}
	if isDamaged(err) && lastGood.ContainerID != "" {
		err = s.restore(lastGood, err)
	}
	delete(s.unreadable, veth)
	if err != nil {
		s.unreadable[veth] = err
	}
	return lastGood, true
}

// isDamaged tells a record that is lost from one that cannot be read just now, or is a later release's.
func isDamaged(err error) bool {
	_, unread := errors.AsType[*fs.PathError](err)
	return errors.Is(err, fs.ErrNotExist) || !unread && !errors.Is(err, statefile.ErrNewer)
}

func (s *Store) restore(record pods.Record, damage error) error {
	// A DEL removes the link before the record, and may have done both since the link was seen.
	if alive, _, err := s.folder.Existing([]string{record.Veth()}); err != nil || len(alive) == 0 {
		return err
	}
	if !s.repairs.Allows(repair.File, s.folder.Path(record.Veth())) {
		return damage
	}
	return s.folder.Restore(record)
}

// extent is partial while a running pod may be missing, or has nothing but its link.
func (s *Store) extent() publish.Extent {
	for veth := range s.unreadable {
		if lastGood, _ := s.pods.Get(veth); lastGood.ContainerID == "" {
			return publish.Partial
		}
	}
	if !s.listed {
		return publish.Partial
	}
	return publish.Complete
}
