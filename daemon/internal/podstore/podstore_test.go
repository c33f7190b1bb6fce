package podstore

import (
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"twill/daemon/internal/links"
	"twill/internal/node/layout"
	"twill/internal/node/pods"
	"twill/internal/reconcile/loop"
	"twill/internal/reconcile/loop/looptest"
	"twill/internal/reconcile/publish"
)

// A fakeLinks is a real folder, on a node whose links the test chooses.
type fakeLinks struct {
	pods.Folder
	dead sync.Map
	// blind is how many of the next looks for links fail.
	blind atomic.Int32
}

func (f *fakeLinks) Existing(veths []string) (alive, dead []string, _ error) {
	if f.blind.Add(-1) >= 0 {
		return nil, nil, syscall.EMFILE
	}
	for _, veth := range veths {
		if _, gone := f.dead.Load(veth); gone {
			dead = append(dead, veth)
		} else {
			alive = append(alive, veth)
		}
	}
	return alive, dead, nil
}

func folderWithPod(t *testing.T) (_ *fakeLinks, veth string) {
	f := &fakeLinks{Folder: pods.Folder(layout.Under(t.TempDir()))}
	record := pods.Record{Attachment: pods.Attachment{ContainerID: "web", IfName: "eth0"}}
	looptest.Want(t, "writing the record", f.Restore(record), nil)
	return f, record.Veth()
}

func TestStore(t *testing.T) {
	looptest.Run(t, "a pod ends with its link", func(t *testing.T, env *loop.Env) {
		f, veth := folderWithPod(t)
		s := looptest.Start(t, New(env, f, links.New(env)))
		looptest.Want(t, "pods", s.Pods().Len(), 1)
		f.dead.Store(veth, true)
		looptest.Want(t, "Refresh", s.Refresh(t.Context(), veth), nil)
		looptest.Want(t, "pods afterwards", s.Pods().Len(), 0)
	})
	looptest.Run(t, "a lost record is written again", func(t *testing.T, env *loop.Env) {
		f, veth := folderWithPod(t)
		looptest.Start(t, New(env, f, links.New(env)))
		looptest.Want(t, "removing it", os.Remove(f.Path(veth)), nil)
		looptest.Pass(2 * time.Second)
		record, _ := f.Load(veth)
		looptest.Want(t, "the record", record.ContainerID, "web")
	})
	looptest.Run(t, "a record that was never read makes the pods partial", func(t *testing.T, env *loop.Env) {
		f, veth := folderWithPod(t)
		looptest.Want(t, "damaging it", os.WriteFile(f.Path(veth), []byte("{"), 0o600), nil)
		s := looptest.Start(t, New(env, f, links.New(env)))
		looptest.Want(t, "extent", s.Pods().Extent(), publish.Partial)
		looptest.Want(t, "problems", len(env.Health.Problems()), 1)
		f.dead.Store(veth, true)
		looptest.Pass(2 * time.Second)
		looptest.Want(t, "extent once it has gone", s.Pods().Extent(), publish.Complete)
	})
	looptest.Run(t, "a listing whose links could not be checked does not count", func(t *testing.T, env *loop.Env) {
		f, _ := folderWithPod(t)
		f.blind.Store(1)
		s := looptest.Start(t, New(env, f, links.New(env)))
		_ = s.Refresh(t.Context(), "another")
		looptest.Want(t, "extent", s.Pods().Extent(), publish.Complete)
		looptest.Want(t, "pods", s.Pods().Len(), 1)
	})
}
