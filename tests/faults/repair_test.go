package faults

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/vishvananda/netlink"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"twill/internal/control/store"
	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/internal/linux/kernel"
	"twill/internal/linux/wgdevice"
	"twill/subnet"
	"twill/svc"
)

func TestEveryDamageIsRepaired(t *testing.T) {
	everywhere(t, func(t *testing.T, s *scene) {
		s.works()
		want := s.holdings()
		var steps []step
		for _, d := range labtest.Damages(s.engine, s.backend) {
			steps = append(steps, step{d.Name, func(s *scene) {
				before := s.repairs(d.Kind)
				s.sh(s.A.Host, "%s", d.Script)
				labtest.Eventually(s, func() error {
					if s.repairs(d.Kind) == before {
						return fmt.Errorf("no repair of the kind %q was counted", d.Kind)
					}
					return nil
				})
				labtest.AwaitHoldings(s, s.A, s.engine, want)
				s.works()
			}})
		}
		s.steps(t, steps...)
		s.awaitWell(s.A)
		labtest.Eventually(t, func() error {
			if logged, counted := strings.Count(s.A.Log(), "msg=repaired"), s.repairs(""); float64(logged) != counted {
				return fmt.Errorf("%d repairs were logged, and %v counted", logged, counted)
			}
			return nil
		})
	})
}

// The kernel announces no change to a WireGuard device.
func TestWireGuardsSettingsAreRepaired(t *testing.T) {
	t.Parallel()
	if !labtest.HasKernelWireGuard(t) {
		labtest.Skip(t, labtest.Modules, "the kernel has no WireGuard")
	}
	s := newScene(t, "nftables", subnet.WireGuard)
	s.works()
	for name, change := range map[string]wgtypes.Config{"peers removed": {ReplacePeers: true}, "key replaced": {PrivateKey: &wgtypes.Key{1: 1}}, "port changed": {ListenPort: new(9)}} {
		before := s.repairs("neighbour")
		labtest.Check(t, s.A.Do(func() error { return wgdevice.Write("flannel-wg", change) }))
		labtest.Eventually(t, func() error {
			if s.repairs("neighbour") == before {
				return fmt.Errorf("%s: no repair was counted", name)
			}
			return nil
		})
		s.works()
	}
}

// writes describes all that a write by a node would change.
func (s *scene) writes() (all []string) {
	gen, err := (&nftables.Conn{NetNS: s.A.Fd()}).GetGen()
	labtest.Check(s, err)
	_, revision, err := s.Store.List(labtest.Context(s), store.Key(s.Store.Keys.Config()))
	labtest.Check(s, err)
	labtest.Check(s, filepath.Walk(filepath.Dir(filepath.Dir(s.A.Paths.RunDir)), func(path string, info fs.FileInfo, err error) error {
		if err == nil && info.Name() != "log" {
			all = append(all, fmt.Sprint(path, info.ModTime()))
		}
		return err
	}))
	return append(all, fmt.Sprint("nftables generation ", gen.ID), fmt.Sprint("store revision ", revision), fmt.Sprint("log ", len(s.A.Log())), fmt.Sprint("repairs ", s.repairs("")))
}

func TestAnIdleNodeWritesNothing(t *testing.T) {
	everywhere(t, func(t *testing.T, s *scene) {
		// On a slow machine the daemon rests for long between two saves.
		labtest.Eventually(t, func() error {
			saved, err := os.ReadFile(s.A.Paths.SavedServices())
			if err == nil && !bytes.Contains(saved, []byte(s.self.ClusterIPs[0].String())) {
				err = errors.New("the last service is not saved")
			}
			return err
		})
		time.Sleep(5 * labtest.Glance())
		routes, done := make(chan netlink.RouteUpdate, 1000), make(chan struct{})
		defer close(done)
		labtest.Check(t, s.A.Do(func() error { return netlink.RouteSubscribe(routes, done) }))
		const comparisons = `twill_sync_duration_seconds_count{kind="full",loop="peers"}`
		before, compared := s.writes(), labtest.Metric(t, s.A, comparisons)
		// A link that is none of twill's has it compare everything.
		s.sh(s.A.Host, "ip link add other type bridge")
		labtest.Eventually(t, func() error {
			if labtest.Metric(t, s.A, comparisons) == compared {
				return errors.New("it has not compared")
			}
			return nil
		})
		time.Sleep(3 * time.Second)
		if after := s.writes(); strings.Join(after, "\n") != strings.Join(before, "\n") {
			t.Errorf("before:\n%s\nafter:\n%s", strings.Join(before, "\n"), strings.Join(after, "\n"))
		}
		for len(routes) > 0 {
			if r := <-routes; r.Protocol == kernel.Protocol {
				t.Errorf("it wrote the route %s", r.Route)
			}
		}
		if got := s.repairs(""); got != 0 {
			t.Errorf("%v repairs, and nothing was ever damaged", got)
		}
	})
}

func TestPause(t *testing.T) {
	labtest.Costly(t)
	labtest.Engines(t, func(t *testing.T, engine string) {
		t.Parallel()
		s := newScene(t, engine, "vxlan")
		want := s.holdings()
		labtest.Twill(t, s.A, "pause", "--for", "30m")
		labtest.Problem(t, s.A, "repairs are paused", "--for 0")
		for _, d := range labtest.Damages(engine, s.backend) {
			if strings.HasSuffix(d.Name, "flushed") && d.Name != "set flushed" || d.Kind == "file" || d.Kind == "sysctl" || d.Name == "hairpin off" || d.Name == "IPVS cleared" {
				s.sh(s.A.Host, "%s", d.Script)
			}
		}
		damaged := s.holdings()
		time.Sleep(2*time.Second + 5*labtest.Glance())
		if err := labtest.Differences(damaged, s.holdings()); err != nil || labtest.Metric(t, s.A, "twill_repairs_paused") != 1 {
			t.Fatalf("in the pause: %v", err)
		}
		labtest.Twill(t, s.A, "pause", "--for", "1ms")
		labtest.AwaitHoldings(t, s.A, engine, want)
		s.works()
		s.awaitWell(s.A)
	})
}

func TestAFightIsReportedAndHurtsNothingElse(t *testing.T) {
	s := once(t)
	want := s.holdings()
	var stopped atomic.Bool
	ended := make(chan error)
	go func() {
		ended <- s.A.Do(func() error {
			for conn := new(nftables.Conn); !stopped.Load(); time.Sleep(5 * time.Millisecond) {
				conn.DelTable(&nftables.Table{Name: "twill-hostports", Family: nftables.TableFamilyINet})
				_ = conn.Flush() // It may not be back yet.
			}
			return nil
		})
	}()
	defer stopped.Store(true)
	labtest.Problem(t, s.A, "another program keeps changing", "twill-hostports")
	s.sh(s.A.Host, "ip link del flannel.1")
	labtest.Reach(t, s.a1, web(svc.TCP, s.Apply(t, labtest.Web("meanwhile", s.b1))))
	stopped.Store(true)
	labtest.Check(t, <-ended)
	s.Delete(t, "meanwhile")
	s.works()
	if got := s.repairs("nftables"); got > 30 || len(s.holdings()) != len(want) {
		t.Errorf("%v repairs, and %v", got, labtest.Differences(want, s.holdings()))
	}
}

func TestChecksumOffload(t *testing.T) {
	s := once(t)
	const tunnel = "flannel.1"
	await := func(want bool) {
		t.Helper()
		labtest.Eventually(t, func() error {
			return s.A.Do(func() error {
				if on, err := kernel.ChecksumOffload(tunnel); err != nil || on != want {
					return errors.Join(fmt.Errorf("the offload is on: %t, want %t", on, want), err)
				}
				return nil
			})
		})
		s.works()
	}
	turnOff := func() { labtest.Check(t, s.A.Do(func() error { return kernel.SetChecksumOffload(tunnel, false) })) }
	await(true)

	// A device that was left with it off, as flannel's is on VMware, keeps it so when it is made anew.
	labtest.Check(t, s.A.Stop())
	turnOff()
	labtest.Start(t, s.A)
	s.sh(s.A.Host, "ip link del %s", tunnel)
	await(false)

	s.A.Flags = []string{"--tunnel-checksum-offload", "on"}
	labtest.Check(t, errors.Join(s.A.Stop(), s.A.Start()))
	await(true)
	turnOff()
	await(true)
}

func TestStateFilesAreWrittenAgain(t *testing.T) {
	s := once(t)
	id := labtest.Ready(t, s.A).ID
	s.sh(s.A.Host, "cd $TWILL_STATE_DIR; rm identity.json; : >network.json")
	labtest.Eventually(t, func() error {
		for _, name := range []string{"identity.json", "network.json"} {
			if text, err := os.ReadFile(filepath.Join(s.A.Paths.StateDir, name)); !strings.Contains(string(text), id) {
				return errors.Join(fmt.Errorf("%s is %q", name, text), err)
			}
		}
		return nil
	})
	labtest.Check(t, s.A.Await(labtest.Context(t), func(lab.Status) bool { return s.repairs("file") == 2 }))
}

// The nftables library cannot wait on a descriptor from 1024 on.
func TestRepairsWithManyDescriptors(t *testing.T) {
	labtest.NeedEngine(t, "userspace")
	t.Parallel()
	s := newScene(t, "userspace", "vxlan")
	for range 1100 {
		labtest.Ask(t, s.a1, web(svc.UDP, s.near))
	}
	want := s.holdings()
	if open := labtest.Metric(t, s.A, "process_open_fds"); open < 1024 {
		t.Fatalf("only %v are open", open)
	}
	s.sh(s.A.Host, "nft flush set inet twill frontends4")
	labtest.AwaitHoldings(t, s.A, s.engine, want)
}
