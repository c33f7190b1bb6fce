package faults

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"testing"
	"text/tabwriter"
	"time"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/internal/linux/kernel"
	leases "twill/subnet/etcd"
	"twill/svc"
)

const rounds = 5

// A recovery is a failure, and a test that passes once the node is over it.
type recovery struct {
	name string
	// cause returns once the failure is there or, for one that twill cannot end, once it is over.
	cause func()
	over  func() bool
}

func (s *scene) carries(to svc.Frontend) func() bool {
	return func() bool {
		_, err := s.a1.Ask(to, 10*time.Millisecond)
		return err == nil
	}
}

func (s *scene) damages() (all []recovery) {
	want := s.holdings()
	for _, d := range labtest.Damages(s.engine, s.backend) {
		all = append(all, recovery{d.Name, func() { s.sh(s.A.Host, "%s", d.Script) }, func() bool {
			got, _ := labtest.Holdings(s.A, s.engine) // What changes under the listing is not whole yet.
			return slices.Equal(got, want) && s.carries(web(svc.UDP, s.far))()
		}})
	}
	return all
}

func (s *scene) outages() []recovery {
	number, changes, carries := 1, 0, s.carries(web(svc.UDP, s.far))
	var changed svc.Service
	change := func() {
		changes++
		labtest.Eventually(s, func() error {
			results, err := s.Catalog.Apply(labtest.Context(s), []svc.Draft{{Service: labtest.Web(fmt.Sprint("change-", changes), s.b1)}})
			if err == nil {
				changed = results[0].Service
			}
			return err
		})
	}
	follows := func() bool { return s.carries(web(svc.UDP, changed))() }
	ready := func() bool {
		status, _ := s.A.Status(labtest.Context(s)) // One that does not answer is not ready.
		return status.Ready && carries()
	}
	return []recovery{
		{"uplink down and up", func() { s.sh(s.A.Host, "ip link set eth0 down; sleep 1; ip link set eth0 up; "+defaultRoute) }, carries},
		{"uplink made anew", func() {
			labtest.Check(s, errors.Join(s.A.Do(func() error { return kernel.DeleteLink("eth0") }), s.A.Plug()))
		}, carries},
		{"daemon killed and started", func() { s.A.Kill(); labtest.Check(s, s.A.Start()) }, ready},
		{"store restarted after 5 s", func() {
			s.StopEtcd()
			time.Sleep(5 * time.Second)
			labtest.Check(s, s.StartEtcd(labtest.Context(s)))
			change()
		}, follows},
		{"cut off from the store for 20 s", func() {
			defer s.CutOffFromStore(s, s.A)()
			change()
			time.Sleep(20 * time.Second)
		}, follows},
		{"address changed", func() {
			number++
			s.A.Addrs = s.LAN(10 + number)
			s.sh(s.A.Host, "ip address flush dev eth0; ip address add %s dev eth0; "+defaultRoute, lab.OnLink(s.A.Addrs)[0])
		}, carries},
		{"store wiped", func() { labtest.Check(s, errors.Join(s.WipeEtcd(), s.StartEtcd(labtest.Context(s)))) }, func() bool {
			stored, _, _ := leases.New(s.Store).Census(labtest.Context(s))
			return len(stored) == len(s.Nodes)
		}},
	}
}

// BenchmarkRecovery times each from the end of its cause. A random pause before it keeps the cause out of
// step with the daemon's timers.
func BenchmarkRecovery(b *testing.B) {
	s := newScene(b, "nftables", "vxlan")
	s.works()
	fmt.Printf("\nTime to recover, of %d rounds; IPv4, vxlan backend, nftables engine.\n", rounds)
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	defer table.Flush()
	_, _ = fmt.Fprintln(table, "failure\tmedian, ms\tlongest, ms")
	damages, times := s.damages(), map[string][]time.Duration{}
	measure := func(r recovery) {
		time.Sleep(rand.N(500 * time.Millisecond))
		r.cause()
		start := time.Now()
		for !r.over() {
			if time.Sleep(2 * time.Millisecond); time.Since(start) > labtest.Patience() {
				b.Fatalf("no recovery from: %s", r.name)
			}
		}
		times[r.name] = append(times[r.name], time.Since(start))
	}
	for range rounds {
		for _, r := range damages {
			measure(r)
		}
		time.Sleep(3 * time.Second) // So that it is no fight.
	}
	outages := s.outages()
	for _, r := range outages {
		for range rounds {
			measure(r)
		}
	}
	for _, r := range append(damages, outages...) {
		sorted := slices.Sorted(slices.Values(times[r.name]))
		_, _ = fmt.Fprintf(table, "%s\t%d\t%d\n", r.name, sorted[rounds/2].Milliseconds(), sorted[rounds-1].Milliseconds())
	}
}
