package faults

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/internal/linux/kernel"
	"twill/internal/node/podrun"
	"twill/svc"
)

// download takes a megabyte through b1's echo, directly and by its service.
func (s *scene) download() {
	s.Helper()
	for _, to := range []svc.Frontend{echo(svc.TCP, s.b1), web(svc.TCP, s.far)} {
		conn := labtest.Dial(s, s.a1, to)
		for range 32 / labtest.Slowdown() {
			_, err := conn.Ask(32 << 10)
			labtest.Check(s, err)
		}
	}
}

func (s *scene) awaitMTU(n *lab.Node, mtu int) {
	s.Helper()
	labtest.Check(s, n.Await(labtest.Context(s), func(status lab.Status) bool { return status.Ready && status.MTU == mtu }))
}

func (s *scene) awaitUplink(name string, number int) {
	s.Helper()
	s.A.Addrs = s.LAN(number)
	labtest.Check(s, s.A.Await(labtest.Context(s), func(status lab.Status) bool {
		return status.Ready && status.Uplinks[0].Interface == name && status.Uplinks[0].PublicIP == s.A.Addrs[0]
	}))
	s.works()
}

const defaultRoute = "ip route replace default via 192.0.2.254"

func TestTheMachineChanges(t *testing.T) {
	labtest.Costly(t)
	everywhere(t, func(t *testing.T, s *scene) {
		before := labtest.Ready(t, s.A)
		s.steps(t,
			step{"the link flaps", func(s *scene) {
				s.sh(s.A.Host, "for i in 1 2 3; do ip link set eth0 down; sleep 0.1; ip link set eth0 up; done; "+defaultRoute)
				s.works()
			}},
			step{"the link is made anew", func(s *scene) {
				labtest.Check(s, errors.Join(s.A.Do(func() error { return kernel.DeleteLink("eth0") }), s.A.Plug()))
				s.works()
			}},
			step{"the MTU changes", func(s *scene) {
				for _, mtu := range []int{1400, 1500} {
					for _, n := range s.Nodes {
						s.sh(n.Host, "ip link set eth0 mtu %d", mtu)
						s.awaitMTU(n, before.MTU+mtu-1500)
					}
					s.works()
					s.download()
				}
			}},
			step{"the interface is renamed", func(s *scene) {
				s.sh(s.A.Host, "ip link set eth0 down; ip link set eth0 name ens3; ip link set ens3 up; "+defaultRoute)
				s.awaitUplink("ens3", 1)
			}},
			step{"the address changes", func(s *scene) {
				s.sh(s.A.Host, "ip address flush dev ens3; ip address add 192.0.2.11/24 dev ens3; "+defaultRoute)
				s.awaitUplink("ens3", 11)
			}},
			step{"the daemon starts before the network", func(s *scene) {
				labtest.Check(s, errors.Join(s.A.Stop(), s.A.Reboot(21)))
				s.sh(s.A.Host, "ip address flush dev eth0; ip link set eth0 down")
				labtest.Check(s, s.A.Start())
				labtest.Problem(s, s.A, "no interface")
				labtest.Check(s, s.A.Configure("eth0", lab.OnLink(s.A.Addrs), s.Router.Addrs))
				if after := s.awaitWell(s.A); !slices.Equal(after.Subnets, before.Subnets) {
					s.Fatalf("it has %v, and had %v", after.Subnets, before.Subnets)
				}
				labtest.Reach(s, labtest.Pod(s, s.A, "again").Host, web(svc.TCP, s.far))
			}},
		)
	})
}

// The path drops what is over 1300 bytes, and says nothing.
func TestSettingTheMTUCuresRunningPods(t *testing.T) {
	labtest.Costly(t)
	everywhere(t, func(t *testing.T, s *scene) {
		overhead := 1500 - labtest.Ready(t, s.A).MTU
		for _, n := range s.Nodes {
			// A card would cut a large send into packets of the uplink's size; a veth does not unless it is told to.
			s.sh(n.Host, "ip link set eth0 gso_max_segs 1")
		}
		s.sh(s.Router, "nft 'add table bridge wire; add chain bridge wire f { type filter hook forward priority -10; }; add rule bridge wire f ip length gt 1300 drop'")
		conn, err := s.a1.Dial(echo(svc.TCP, s.b1), 5*labtest.Glance())
		labtest.Check(t, err)
		defer conn.Close()
		if _, err := conn.Ask(5000); err == nil {
			t.Fatal("large packets pass")
		}
		// WireGuard pads to 16 bytes, and is allowed IPv6's header in either family.
		mtu := map[bool]int{false: 1300, true: 1312}[labtest.Ready(t, s.A).Backend == "wireguard"]
		labtest.Eventually(t, func() error {
			_, err := s.A.Twill("doctor", "--timeout", labtest.Scaled(5*time.Second).String())
			if want := fmt.Sprint("twill network set --mtu ", mtu); err == nil || !contains(err, want) {
				return errors.Join(fmt.Errorf("want %q", want), err)
			}
			return nil
		})
		labtest.Twill(t, s.A, "network", "set", "--mtu", strconv.Itoa(mtu))
		s.awaitMTU(s.A, mtu-overhead)
		s.awaitMTU(s.B, mtu-overhead)
		s.works()
		s.download()
	})
}

func TestAPeerJoinsBeforeTheTunnelCanBeMade(t *testing.T) {
	labtest.NeedEngine(t, "nftables")
	t.Parallel()
	b := labtest.Empty(t, labtest.On("nftables", lab.IPv4))
	blocked, peer := b.Machine(t), b.Machine(t)
	labtest.Sh(t, blocked.Host, "ip link add other type vxlan id 1 dstport 8472")
	labtest.Check(t, blocked.Start())
	labtest.Problem(t, blocked, "flannel.1")
	labtest.Start(t, peer)
	labtest.Check(t, blocked.Await(labtest.Context(t), func(s lab.Status) bool { return s.Peers == 1 }))
	labtest.Sh(t, blocked.Host, "ip link del other")
	labtest.Ready(t, blocked)
	labtest.ReachPod(t, labtest.Pod(t, blocked, "a").Host, labtest.Pod(t, peer, "b").Host)
}

func TestAFullDisk(t *testing.T) {
	labtest.Engines(t, func(t *testing.T, engine string) {
		t.Parallel()
		s := newScene(t, engine, "vxlan")
		dir := s.A.Paths.StateDir
		labtest.Check(t, s.A.Stop())
		s.sh(s.A.Host, "cp -a %s %[1]s.kept", dir)
		labtest.Check(t, unix.Mount("small", dir, "tmpfs", 0, "size=256k"))
		t.Cleanup(func() { labtest.Check(t, unix.Unmount(dir, unix.MNT_DETACH)) })
		s.sh(s.A.Host, "cp -a %s.kept/. %[1]s; cat /dev/zero >%[1]s/filler || true", dir)

		// It starts, and follows new nodes and services.
		labtest.Start(t, s.A)
		c := s.Machine(t)
		labtest.Start(t, c)
		service := labtest.Web("new", labtest.Pod(t, c, "c1").Host)
		service.Ports[0].NodePort = nodePort + 1
		service = s.Apply(t, service)
		labtest.Reach(t, s.a1, web(svc.TCP, service))
		if !labtest.Problem(t, s.A, "no space left", "make room").Ready {
			t.Error("the node is not ready")
		}
		_, err := s.A.AddPod(labtest.Context(t), podrun.Spec{Name: "refused"})
		labtest.Refused(t, err, "no space left")

		// With room again it saves all that it could not, and so comes up without the store.
		labtest.Check(t, os.Remove(filepath.Join(dir, "filler")))
		s.awaitWell(s.A)
		s.StopEtcd()
		labtest.Check(t, errors.Join(s.A.Stop(), s.A.Reboot(1)))
		labtest.Start(t, s.A)
		labtest.Reach(t, labtest.Pod(t, s.A, "after").Host, web(svc.TCP, service))
	})
}

func TestAStateFileIsCutShort(t *testing.T) {
	s := once(t)
	before := labtest.Ready(t, s.A)
	for _, name := range []string{"identity.json", "network.json", "services.json"} {
		labtest.Check(t, errors.Join(s.A.Stop(), os.Truncate(filepath.Join(s.A.Paths.StateDir, name), 20), s.A.Start()))
		if after := s.awaitWell(s.A); after.ID != before.ID || !slices.Equal(after.Subnets, before.Subnets) {
			t.Fatalf("with %s cut short it is %s with %v, and was %s with %v", name, after.ID, after.Subnets, before.ID, before.Subnets)
		}
		s.works()
	}
	// A pod whose record is lost keeps its address and its traffic, and is named.
	records, _ := filepath.Glob(filepath.Join(s.A.Paths.StateDir, "pods", "*.json"))
	labtest.Check(t, errors.Join(s.A.Stop(), os.Truncate(records[0], 20), os.Truncate(records[1], 0), s.A.Start()))
	labtest.Problem(t, s.A, filepath.Base(records[0]))
	if addr := labtest.Pod(t, s.A, "new").Addrs[0]; addr == s.a1.Addrs[0] || addr == s.a2.Addrs[0] {
		t.Errorf("%s is given out twice", addr)
	}
	labtest.Reach(t, s.a1, web(svc.TCP, s.near))
}

// The clock is the whole machine's, so only a throw-away machine's is set, while no other test runs.
func TestTheClockJumps(t *testing.T) {
	labtest.NeedEngine(t, "ipvs")
	if labtest.Slowdown() == 1 {
		labtest.Skip(t, labtest.Modules, "only a virtual machine's clock may be set")
	}
	s := newScene(t, "ipvs", "vxlan", "--subnet-lease-ttl", "10s")
	labtest.Twill(t, s.B, "pause", "--for", "1h")
	stop := s.steady()
	const year = 365 * 24 * time.Hour
	for i, jump := range []time.Duration{year, -2 * year, year} {
		labtest.Check(t, unix.Settimeofday(new(unix.NsecToTimeval(time.Now().Add(jump).UnixNano()))))
		labtest.Reach(t, s.a1, web(svc.TCP, s.Apply(t, labtest.Web(fmt.Sprint("after-", i), s.b1))))
		s.awaitWell(s.A)
		labtest.Problem(t, s.B, "paused for another 5")
	}
	stop()
}
