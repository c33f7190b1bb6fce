package faults

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/internal/node/podrun"
	"twill/subnet"
	leases "twill/subnet/etcd"
	"twill/svc"
)

func contains(err error, text string) bool { return strings.Contains(err.Error(), text) }

// awaitOwners waits until the store gives every node the subnet that it has.
func (s *scene) awaitOwners() {
	s.Helper()
	labtest.Eventually(s, func() error {
		stored, _, err := leases.New(s.Store).Census(labtest.Context(s))
		for _, n := range s.Nodes {
			status, failure := n.Status(labtest.Context(s))
			if !slices.ContainsFunc(stored, func(l subnet.Lease) bool {
				return string(l.ID) == status.ID && slices.Equal(l.Subnets(), status.Subnets)
			}) {
				return errors.Join(fmt.Errorf("%s has %v, and the store %v", n.Name, status.Subnets, stored), err, failure)
			}
		}
		return nil
	})
}

func TestALongPartitionFromTheStore(t *testing.T) {
	labtest.Costly(t)
	everywhere(t, func(t *testing.T, s *scene) {
		own, stop := labtest.Ready(t, s.A).Subnets[0], s.steady()
		heal := s.CutOffFromStore(s, s.A)
		// Both its lease key and its sign of life end in that time.
		labtest.Eventually(t, func() error {
			if _, live, err := leases.New(s.Store).Census(labtest.Context(t)); err != nil || len(live) > 1 {
				return errors.Join(errors.New("it still counts as connected"), err)
			}
			return nil
		})
		c := s.Machine(t)
		if got := labtest.Start(t, c).Subnets[0]; got == own {
			t.Fatalf("the newcomer was given %s", got)
		}
		labtest.ReachPod(t, labtest.Pod(t, s.A, "during").Host, s.b1)
		heal()
		labtest.ReachPod(t, s.a1, labtest.Pod(t, c, "c1").Host)
		s.awaitOwners()
		stop()
	}, "--subnet-lease-ttl", "5s")
}

func TestTheStoreGoesBackInTime(t *testing.T) {
	labtest.Costly(t)
	everywhere(t, func(t *testing.T, s *scene) {
		restore, err := s.SaveEtcd(labtest.Context(t))
		labtest.Check(t, err)
		c := s.Machine(t)
		labtest.Start(t, c)
		c1 := labtest.Pod(t, c, "c1").Host
		later := s.Apply(t, labtest.Web("later", c1))
		labtest.Reach(t, s.a1, web(svc.TCP, later))

		// The node that the old store does not know comes back to it last.
		load := labtest.StartLoad(s.a1, []svc.Frontend{echo(svc.UDP, c1), web(svc.UDP, s.far)}, 100/labtest.Slowdown(), 50)
		defer load.Stop(t, 0)
		heal := s.CutOffFromStore(s, c)
		labtest.Check(t, restore(labtest.Context(t)))
		labtest.AwaitServers(t, s.a1, web(svc.TCP, later))
		heal()
		s.awaitOwners()
		labtest.Reach(t, c1, web(svc.TCP, s.Apply(t, labtest.Web("afterwards", s.a1))))
		load.Await(t, 10)
	})
}

func TestTheStoreLosesEverything(t *testing.T) {
	labtest.Costly(t)
	everywhere(t, func(t *testing.T, s *scene) {
		load := labtest.StartLoad(s.a1, []svc.Frontend{echo(svc.UDP, s.b1)}, 100/labtest.Slowdown(), 50)
		defer load.Stop(t, 0)
		labtest.Check(t, errors.Join(s.WipeEtcd(), s.StartEtcd(labtest.Context(t))))
		labtest.Eventually(t, func() error { return leases.New(s.Store).SetConfig(labtest.Context(t), s.NetworkConfig(), false) })
		s.awaitOwners()
		s.far, s.near, s.self = s.Put(t, s.far), s.Put(t, s.near), s.Put(t, s.self)
		s.works()
		load.Await(t, 10)
	})
}

// A store that has lost a node's record cannot know of a node that it does not hear from.
func TestTwoNodesClaimOneSubnet(t *testing.T) {
	s := once(t)
	restore, err := s.SaveEtcd(labtest.Context(t))
	labtest.Check(t, err)
	first, second := s.Machine(t), s.Machine(t)
	contested := labtest.Start(t, first).Subnets[0]
	pod := labtest.Pod(t, first, "stays")
	heal := s.CutOffFromStore(s, first)
	labtest.Check(t, restore(labtest.Context(t)))
	if got := labtest.Start(t, second).Subnets[0]; got != contested {
		t.Skipf("the newcomer lost a race for %s, and took %s", contested, got)
	}
	heal()
	labtest.Problem(t, first, "no longer owns its subnet", second.Name)
	_, err = first.AddPod(labtest.Context(t), podrun.Spec{})
	labtest.Refused(t, err, "no longer owns its subnet")
	// It does not forget that, even if it restarts while the store is away.
	labtest.Check(t, first.Stop())
	heal = s.CutOffFromStore(s, first)
	labtest.Check(t, first.Start())
	labtest.Check(t, first.Await(labtest.Context(t), func(s lab.Status) bool {
		return s.Ready || len(s.Problems) > 0 && s.Problems[0].Part == "lease"
	}))
	_, err = first.AddPod(labtest.Context(t), podrun.Spec{})
	labtest.Refused(t, err, "not ready")
	heal()
	// Both pods have one address, and the client's node may be the last to find the store again.
	winner := labtest.Pod(t, second, "winner")
	labtest.Eventually(t, func() error {
		if answer := labtest.Reach(t, s.a1, lab.At(svc.TCP, winner.Addrs[0], labtest.EchoPort)); answer.Server != winner.Name {
			return fmt.Errorf("%s is answered by %s", winner.Addrs[0], answer.Server)
		}
		return nil
	})

	labtest.Check(t, pod.Remove(labtest.Context(t)))
	labtest.Check(t, first.Await(labtest.Context(t), func(s lab.Status) bool { return s.Ready && s.Subnets[0] != contested }))
	s.awaitOwners()
}

func TestANodeThatNeverComesBackIsDropped(t *testing.T) {
	s := once(t)
	restore, err := s.SaveEtcd(labtest.Context(t))
	labtest.Check(t, err)
	c := s.Machine(t)
	labtest.Start(t, c)
	labtest.Check(t, s.AwaitMesh(labtest.Context(t)))
	labtest.Check(t, errors.Join(c.Stop(), restore(labtest.Context(t))))
	time.Sleep(10 * time.Second) // Most of its time of grace.
	labtest.Check(t, s.A.Await(labtest.Context(t), func(s lab.Status) bool { return s.Peers == 1 }))
}
