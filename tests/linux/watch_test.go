package linux

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"twill/internal/lab/labtest"
	"twill/internal/linux/kernel"
)

// watch returns a function that runs a script, and returns the events that it caused.
func (m machine) watch() func(script string) []kernel.Event {
	ctx, cancel := context.WithCancel(context.Background())
	events := make(chan kernel.Event, 4096)
	var wg sync.WaitGroup
	wg.Go(func() {
		if err := m.Do(func() error { return kernel.Watch(ctx, func(e kernel.Event) { events <- e }) }); err != nil {
			m.t.Error(err)
		}
	})
	m.t.Cleanup(func() { cancel(); wg.Wait() })
	until := func(isLast func(kernel.Event) bool) (all []kernel.Event) {
		for {
			select {
			case e := <-events:
				if isLast(e) {
					return all
				}
				all = append(all, e)
			case <-time.After(labtest.Patience()):
				m.t.Fatalf("the last event did not come after %+v", all)
			}
		}
	}
	until(func(e kernel.Event) bool { return e.Subject == kernel.Anything })
	return func(script string) []kernel.Event {
		m.sh(script + "; ip route add blackhole 203.0.113.0/24; ip route del 203.0.113.0/24")
		return until(func(e kernel.Event) bool { return e.Deleted && e.Dst == prefix("203.0.113.0/24") })
	}
}

// wantOnly checks that a link has events, and that they all have one subject.
func wantOnly(t *testing.T, events []kernel.Event, link string, want kernel.Subject) {
	t.Helper()
	events = slices.DeleteFunc(slices.Clone(events), func(e kernel.Event) bool { return e.Link != link })
	if len(events) == 0 || slices.ContainsFunc(events, func(e kernel.Event) bool { return e.Subject != want }) {
		t.Errorf("the events of %s are %+v, want some, all with the subject %d", link, events, want)
	}
}

func TestAnUplinkIsNoPodsLinkWhateverItsName(t *testing.T) {
	for _, name := range []string{"veth0", "veth0123abcd", "veth0123456789a"} {
		for _, when := range []string{"before the watch", "during the watch"} {
			t.Run(name+" "+when, func(t *testing.T) {
				m := newMachine(t)
				create := "ip link add " + name + " up type veth peer far; ip address add 198.51.100.1/24 dev " + name
				if when == "before the watch" {
					m.sh(create)
					create = "true"
				}
				do := m.watch()
				do(create + "; ip link add cni0 type bridge")
				for _, script := range []string{
					"ip link set $dev mtu 1400",
					"tc qdisc add dev $dev root pfifo; ip link set $dev down",
					"ip link set $dev master cni0",
					"ip address flush dev $dev; ip link set $dev up",
					"ip link del $dev",
				} {
					wantOnly(t, do("dev="+name+"; "+script), name, kernel.Node)
				}
			})
		}
	}
}

func TestAPodsLinkIsToldOfByItsRecordsName(t *testing.T) {
	const made, adopted, flannels = "veth0123456789a", "vethaaaaaaaaaaa", "veth0123abcd"
	m := newMachine(t)
	m.sh("ip link add " + flannels + " type veth peer one; ip link add cni0 up type bridge")
	m.sh("ip link set " + flannels + " master cni0 up")
	do := m.watch()
	wantOnly(t, do("ip link set "+flannels+" mtu 1400"), flannels, kernel.PodLink)
	do("ip link property add dev " + flannels + " altname " + adopted)
	wantOnly(t, do("ip link add "+made+" type veth peer two; ip link set "+made+" master cni0 up"), made, kernel.PodLink)
	for _, name := range []string{made, adopted} {
		for _, script := range []string{
			"bridge link set dev $dev hairpin on",
			"tc qdisc add dev $dev root pfifo",
			"ip link set $dev nomaster",
			"ip link set $dev master cni0; ip link del $dev",
		} {
			events := do("dev=" + name + "; " + script)
			wantOnly(t, events, name, kernel.PodLink)
			if slices.ContainsFunc(events, func(e kernel.Event) bool { return e.Link == flannels }) {
				t.Errorf("%s: an event has the name that flannel gave: %+v", script, events)
			}
		}
	}
}

func TestEntriesAreWatchedOnOurVXLANDevicesAlone(t *testing.T) {
	m := newMachine(t)
	m.sh("ip link add flannel.1 type vxlan id 1 dstport 8472")
	do := m.watch()
	do("ip link add flannel.7 type vxlan id 7 dstport 8472; ip link add other type vxlan id 8 dstport 8472")
	for device, want := range map[string]bool{"flannel.1": true, "flannel.7": true, "other": false} {
		events := do("ip neigh add 10.244.1.0 lladdr 02:00:00:00:00:01 dev " + device)
		if got := slices.ContainsFunc(events, func(e kernel.Event) bool { return e.Subject == kernel.Entry }); got != want {
			t.Errorf("an entry on %s was told of: %t, want %t", device, got, want)
		}
	}
}

func TestOnlyAProcessThatMayChangeTheNetworkCountsAsRunning(t *testing.T) {
	const nobody = 65534
	asRoot := []syscall.SysProcIDMap{{HostID: nobody, Size: 1}}
	for name, tc := range map[string]struct {
		attrs *syscall.SysProcAttr
		want  bool
	}{
		"root":                     {nil, true},
		"root, in another network": {&syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}, false},
		"a user":                   {&syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}, false},
		"a user, as root of a namespace": {&syscall.SysProcAttr{
			Cloneflags:  syscall.CLONE_NEWUSER,
			UidMappings: asRoot,
			GidMappings: asRoot,
			Credential:  &syscall.Credential{NoSetGroups: true},
		}, false},
	} {
		t.Run(name, func(t *testing.T) {
			ns := labtest.Namespace(t)
			if tc.attrs != nil && tc.attrs.Credential != nil {
				labtest.NeedRoot(t)
			}
			// Unlike the test's own folder, this one can be opened to every user.
			dir, err := os.MkdirTemp("/run", "namesake")
			labtest.Check(t, err)
			defer os.RemoveAll(dir)
			labtest.Check(t, os.Chmod(dir, 0o755))
			cmd := exec.Command(filepath.Join(dir, "flanneld"), "60")
			labtest.Check(t, os.Symlink(labtest.Tool(t, "sleep"), cmd.Path))
			cmd.SysProcAttr = tc.attrs
			labtest.Check(t, ns.Do(cmd.Start))
			defer func() { _, _ = cmd.Process.Kill(), cmd.Wait() }()
			// The kernel names a process, and settles its capabilities, before it gives it its arguments.
			labtest.Eventually(t, func() error {
				line, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", cmd.Process.Pid))
				return labtest.Differences([]string{cmd.Path + "\x0060\x00"}, []string{string(line)})
			})
			labtest.Check(t, ns.Do(func() error {
				if got := kernel.Running("flanneld")["flanneld"]; got != tc.want {
					t.Errorf("it counts as running: %t, want %t", got, tc.want)
				}
				return nil
			}))
		})
	}
}
