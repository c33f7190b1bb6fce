// Package modules tests the loading of kernel modules. It needs a kernel that has just booted.
package modules

import (
	"errors"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/internal/linux/netns"
	"twill/svc"
)

func TestMain(m *testing.M) { labtest.Main(m) }

// A module that the kernel loads in the middle of a request, with that request's lock held, waits
// for a dying namespace that wants the same lock. No link can then be changed until a reboot.
func TestModulesLoadWhileNamespacesDie(t *testing.T) {
	labtest.NeedEngine(t, "ipvs")
	for _, module := range []string{"br_netfilter", "ip_vs_lblc", "ip_vs_lblcr"} {
		if _, err := os.Stat("/sys/module/" + module); err == nil {
			labtest.Skip(t, labtest.Modules, module+" is loaded already")
		}
	}
	// A container has no modprobe. The kernel runs its own outside the sandbox.
	labtest.Check(t, unix.Mount(os.DevNull, labtest.Tool(t, "modprobe"), "", unix.MS_BIND, ""))
	ipvsadm := labtest.Tool(t, "ipvsadm")
	b := labtest.Empty(t, labtest.On("ipvs", lab.IPv4))
	n := b.Machine(t)
	var churn errgroup.Group
	t.Cleanup(func() { labtest.Check(t, churn.Wait()) })
	churn.Go(func() (err error) {
		for err == nil && t.Context().Err() == nil {
			err = dropNamespace(n)
			time.Sleep(labtest.Scaled(5 * time.Millisecond))
		}
		return err
	})

	pod := startBesideGuests(t, b, n)
	for _, scheduler := range []svc.Scheduler{svc.LocalityLeastConnection, svc.LocalityLeastConnectionReplicated} {
		s := labtest.Web(scheduler.String(), pod.Host)
		s.Scheduler = scheduler
		labtest.Reach(t, n.Host, lab.At(svc.TCP, b.Put(t, s).ClusterIPs[0], 80))
		servers, err := n.Run(exec.Command(ipvsadm, "-Sn"))
		labtest.Check(t, err)
		labtest.Contains(t, servers, "-s "+scheduler.String()+"\n")
	}
}

// dropNamespace ends a namespace that still has a link to the node, as a killed pod's has. It does
// nothing while the last one is still ending.
func dropNamespace(n *lab.Node) error {
	const link = "dying"
	if n.Do(func() error { _, err := netlink.LinkByName(link); return err }) == nil {
		return nil
	}
	ns, err := netns.New()
	if err != nil {
		return err
	}
	return errors.Join(n.Do(func() error {
		veth := netlink.NewVeth(netlink.NewLinkAttrs())
		veth.Name, veth.PeerName, veth.PeerNamespace = link, "eth0", netlink.NsFd(ns.Fd())
		return netlink.LinkAdd(veth)
	}), ns.Close())
}
