package faults

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/internal/node/localapi"
	"twill/internal/node/podrun"
	"twill/internal/node/pods"
	"twill/subnet"
	"twill/svc"
)

// onEngines runs a test on vxlan with each of some engines.
func onEngines(t *testing.T, engines string, test func(*testing.T, *scene)) {
	t.Parallel()
	for engine := range strings.FieldsSeq(engines) {
		t.Run(engine, func(t *testing.T) {
			labtest.NeedEngine(t, engine)
			t.Parallel()
			test(t, newScene(t, engine, subnet.VXLAN))
		})
	}
}

const (
	kernelEngines = "nftables ipvs"
	allEngines    = "nftables ipvs userspace"
)

func (s *scene) statePath(name string) string { return filepath.Join(s.A.Paths.StateDir, name) }

// awaitSaved waits until A has some texts, such as the names of services, in its saved services.
func (s *scene) awaitSaved(texts ...string) {
	s.Helper()
	labtest.Eventually(s, func() error {
		saved, err := os.ReadFile(s.statePath("services.json"))
		for _, text := range texts {
			if !strings.Contains(string(saved), `"`+text+`"`) {
				return errors.Join(fmt.Errorf("%s is not saved", text), err)
			}
		}
		return nil
	})
}

// recordOf returns the file of the record of a pod on A.
func (s *scene) recordOf(name string) string {
	s.Helper()
	paths, _ := filepath.Glob(s.statePath("pods/*.json"))
	for _, path := range paths {
		if text, _ := os.ReadFile(path); strings.Contains(string(text), `"`+name+`"`) {
			return path
		}
	}
	s.Fatalf("%s has no record among %v", name, paths)
	return ""
}

func withHostPort(name string, port uint16) podrun.Spec {
	return podrun.Spec{Name: name, HostPorts: []pods.HostPort{{Port: port, PodPort: labtest.EchoPort}}}
}

func picking(name, pattern string) svc.Service {
	s := labtest.Web(name)
	s.Selector = svc.Selector{"name": pattern}
	return s
}

func TestARestartWithoutTheStoreStillRepairs(t *testing.T) {
	onEngines(t, allEngines, func(t *testing.T, s *scene) {
		s.awaitSaved("far", "near", "self")
		s.StopEtcd()
		labtest.Check(t, s.A.Stop())
		labtest.Start(t, s.A)
		s.sh(s.A.Host, "nft flush ruleset")
		s.works()
	})
}

// The userspace engine's services end with its daemon, so there it has no record of them.
func TestAHostPortPrunesNoServiceThatOnlyTheKernelKnows(t *testing.T) {
	onEngines(t, kernelEngines, func(t *testing.T, s *scene) {
		s.StopEtcd()
		labtest.Check(t, errors.Join(s.A.Stop(), os.WriteFile(s.statePath("services.json"), []byte(`{"version"`), 0o600)))
		labtest.Start(t, s.A)
		pod := labtest.PodOf(t, s.A, withHostPort("late", hostPort+1))
		labtest.Ask(t, s.Router, lab.At(svc.TCP, s.A.Addrs[0], hostPort+1))
		s.works()
		labtest.Check(t, pod.Remove(labtest.Context(t)))
		s.works()
	})
}

func TestServicesThatCannotBeSavedAreInTheStatus(t *testing.T) {
	onEngines(t, allEngines, func(t *testing.T, s *scene) {
		dir := s.A.Paths.StateDir
		labtest.Check(t, s.A.Stop())
		s.sh(s.A.Host, "cp -a %s %[1]s.kept", dir)
		labtest.Check(t, unix.Mount("small", dir, "tmpfs", 0, "size=256k"))
		t.Cleanup(func() { labtest.Check(t, unix.Unmount(dir, unix.MNT_DETACH)) })
		s.sh(s.A.Host, "cp -a %s.kept/. %[1]s", dir)
		labtest.Start(t, s.A)
		// Once this is saved, the services are all that is left to write.
		s.Apply(t, labtest.Web("before", s.b1))
		s.awaitSaved("before")
		s.sh(s.A.Host, "cat /dev/zero >%s/filler || true", dir)

		labtest.Reach(t, s.a1, web(svc.TCP, s.Put(t, labtest.Web("unsaved", s.b1))))
		if !labtest.Problem(t, s.A, "no space left").Ready {
			t.Error("the node is not ready")
		}
		labtest.Check(t, os.Remove(s.statePath("filler")))
		s.awaitWell(s.A)
		s.awaitSaved("unsaved")
	})
}

func TestAFailedReadOfThePodsWithdrawsNothing(t *testing.T) {
	for name, path := range map[string]func(*scene) string{
		"folder": func(s *scene) string { return s.statePath("pods") },
		"record": func(s *scene) string { return s.recordOf("a2") },
	} {
		t.Run(name, func(t *testing.T) {
			onEngines(t, allEngines, func(t *testing.T, s *scene) {
				picked := web(svc.TCP, s.Apply(t, picking("picked", "a2")))
				labtest.Reach(t, s.b1, picked)
				// Root reads whatever the mode, but no one reads a link that leads to itself.
				path, aside := path(s), s.statePath("aside")
				labtest.Check(t, s.A.Signal(unix.SIGSTOP))
				labtest.Check(t, errors.Join(os.Rename(path, aside), os.Symlink(path, path), s.A.Signal(unix.SIGCONT)))
				s.podsChanged()
				labtest.Problem(t, s.A, path)
				s.Settle(t)
				s.Settle(t)
				labtest.Ask(t, s.Router, lab.At(svc.TCP, s.A.Addrs[0], hostPort))
				labtest.Ask(t, s.a1, picked)
				labtest.Ask(t, s.b1, picked)

				labtest.Check(t, s.A.Signal(unix.SIGSTOP))
				labtest.Check(t, errors.Join(os.Remove(path), os.Rename(aside, path), s.A.Signal(unix.SIGCONT)))
				s.podsChanged()
				s.awaitWell(s.A)
			})
		})
	}
}

// podsChanged tells A's daemon what the plugin does after a DEL.
func (s *scene) podsChanged() {
	_, _ = localapi.Get[struct{}](labtest.Context(s), s.A.Paths.Socket(), localapi.PathPodsChanged) // It may answer with the fault.
}
