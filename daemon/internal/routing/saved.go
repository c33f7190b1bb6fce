package routing

import (
	"cmp"
	"errors"
	"io/fs"
	"log/slog"
	"maps"
	"path/filepath"
	"slices"
	"sync/atomic"
	"time"

	"twill/internal/node/layout"
	"twill/internal/node/statefile"
	"twill/svc"
)

var savedFormat = statefile.Format[savedServices]{Version: 1}

type savedServices struct {
	Services []*svc.Service `json:"services"`
}

// saveRest is how many times longer than a save the pause after it is. It keeps a large, busy
// cluster from spending its time on saving.
const saveRest = 50

// A saver keeps the services on disk, for a node that boots while the store is down.
type saver struct {
	path  string
	dirty bool
	// idle holds the time from which the next save may start. It is empty while one runs.
	idle chan time.Time
	// failed says that the last save did, as on a full disk, so that another is due.
	failed *atomic.Bool
}

func savedPath(p layout.Paths) string { return filepath.Join(p.StateDir, "services.json") }

func newSaver(p layout.Paths) saver {
	s := saver{path: savedPath(p), idle: make(chan time.Time, 1), failed: new(atomic.Bool)}
	s.idle <- time.Time{}
	return s
}

func (s *saver) load(log *slog.Logger) []svc.Service {
	saved, err := savedFormat.Load(s.path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		log.Warn("the saved services cannot be read", "error", err)
	}
	var services []svc.Service
	for _, service := range saved.Services {
		if service != nil && service.Validate() == nil {
			services = append(services, *service)
		}
	}
	return services
}

// saveSoon starts a save in the background, if one is due.
func (s *saver) saveSoon(services map[svc.ID]*svc.Service, log *slog.Logger) {
	select {
	case from := <-s.idle:
		if !s.dirty && !s.failed.Load() || time.Now().Before(from) {
			s.idle <- from
			return
		}
		s.dirty = false
		go s.save(slices.Collect(maps.Values(services)), log)
	default:
	}
}

// flush waits for any save that runs, and saves what it lacked.
func (s *saver) flush(services map[svc.ID]*svc.Service, log *slog.Logger) {
	if <-s.idle; s.dirty || s.failed.Load() {
		s.save(slices.Collect(maps.Values(services)), log)
	}
}

func (s *saver) save(services []*svc.Service, log *slog.Logger) {
	start := time.Now()
	slices.SortFunc(services, func(a, b *svc.Service) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
	})
	err := savedFormat.Save(s.path, savedServices{services})
	if !s.failed.Swap(err != nil) && err != nil {
		log.Warn("the services cannot be saved", "error", err)
	}
	s.idle <- time.Now().Add(saveRest * time.Since(start))
}
