package engines

import (
	"flag"
	"fmt"
	"math"
	"net/netip"
	"regexp"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/nftables"
	"pgregory.net/rapid"

	"twill/internal/lab/labtest"
	"twill/internal/lab/svctest"
	"twill/svc"
)

// A failer is a test, or one run of a property.
type failer interface {
	Helper()
	Fatal(...any)
	Fatalf(string, ...any)
}

func must(t failer, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// kernelEngines runs a test for each engine that keeps its routes in the kernel.
func kernelEngines(t *testing.T, test func(t *testing.T, engine string)) {
	labtest.Engines(t, func(t *testing.T, engine string) {
		if engine != "userspace" {
			test(t, engine)
		}
	})
}

func tableOf(services ...svc.Service) *svc.Table {
	table := svc.NewTable()
	for _, s := range services {
		table.Set(s.ID(), s.Created, s.Routes(svctest.Node()))
	}
	return table
}

func sorted(routes []*svc.Route) []*svc.Route {
	return slices.SortedFunc(slices.Values(routes), func(a, b *svc.Route) int { return a.Frontend.Compare(b.Frontend) })
}

// recover returns what a new engine reads from the kernel, with an owner for each frontend.
func (n *node) recover() ([]*svc.Route, error) {
	if err := n.open(); err != nil {
		return nil, err
	}
	routes, err := n.engine.(svc.Recoverer).Recover()
	for _, r := range routes {
		r.Owner = svc.ID(r.Frontend.String())
	}
	return routes, err
}

var poolNumbers = regexp.MustCompile(`^(\S+ timeout[46]-\d+) \w+: $|^(\S+ \S+-pools \w+): \w+$`)

// rulesLessPools lists the kernel's rules without the numbers of affinity pools.
func rulesLessPools(engine string) ([]string, error) {
	lines, err := labtest.Rules(engine)
	for i, line := range lines {
		lines[i] = poolNumbers.ReplaceAllString(line, "$1$2")
	}
	return slices.Compact(lines), err
}

func sameShares(a, b []svc.Target) bool {
	total := func(targets []svc.Target) (sum float64) {
		for _, t := range targets {
			sum += float64(t.Weight)
		}
		return sum
	}
	return slices.EqualFunc(a, b, func(x, y svc.Target) bool {
		return x.Addr == y.Addr && math.Abs(float64(x.Weight)/total(a)-float64(y.Weight)/total(b)) < 0.01
	})
}

func sameService(a, b *svc.Route) bool {
	return a.Frontend == b.Frontend && sameShares(a.Targets, b.Targets) && sameShares(a.Inside, b.Inside) &&
		a.Drop == b.Drop && a.KeepSource == b.KeepSource && slices.Equal(a.SourceRanges, b.SourceRanges) &&
		(len(a.Targets) == 0 || a.AffinitySeconds == b.AffinitySeconds)
}

func describe(routes []*svc.Route) (text string) {
	for _, r := range routes {
		text += fmt.Sprintf("\n%+v", *r)
	}
	return text
}

// wantRecovered fails unless a new engine reads these routes from the kernel.
func (n *node) wantRecovered(want []*svc.Route) ([]*svc.Route, error) {
	got, err := n.recover()
	if err == nil && !slices.EqualFunc(sorted(want), got, sameService) {
		err = fmt.Errorf("recovered:%s\nwant:%s", describe(got), describe(sorted(want)))
	}
	return got, err
}

func TestRecoveredRoutesKeepTheKernelAsItIs(t *testing.T) {
	labtest.Check(t, flag.Set("rapid.checks", fmt.Sprint(100/labtest.Slowdown())))
	kernelEngines(t, func(t *testing.T, engine string) {
		rapid.Check(t, func(t *rapid.T) {
			routes := tableOf(rapid.SliceOfN(svctest.Service(), 0, 4).Draw(t, "services")...).Routes()
			must(t, onNode(engine, func(n *node) error { return n.checkRecovery(routes) }))
		})
	})
}

func (n *node) checkRecovery(routes []*svc.Route) error {
	if _, err := n.wantRecovered(nil); err != nil {
		return err
	}
	hostPort := &svc.Route{
		Frontend: svc.Frontend{Addr: netip.MustParseAddrPort("192.0.2.1:8888")},
		Kind:     svc.HostPort,
		Targets:  []svc.Target{{Addr: netip.MustParseAddrPort("10.244.1.9:80"), Weight: 1}},
	}
	if err := n.engine.Sync(append(slices.Clip(routes), hostPort)); err != nil {
		return err
	}
	before, err := rulesLessPools(n.name)
	if err != nil {
		return err
	}
	recovered, err := n.wantRecovered(routes)
	if err != nil {
		return err
	}
	if err := n.engine.Sync(append(recovered, hostPort)); err != nil {
		return err
	}
	after, err := rulesLessPools(n.name)
	if diff := cmp.Diff(before, after); err == nil && diff != "" {
		return fmt.Errorf("the recovered routes changed the kernel:\n%s", diff)
	}
	return err
}

// inNode runs a test on the thread of a new node.
func inNode(t *testing.T, engine string, test func(n *node)) {
	labtest.NeedEngine(t, engine)
	must(t, onNode(engine, func(n *node) error {
		test(n)
		return nil
	}))
}

// openAndRestricted returns a service that is open to all, and the route of one that has source ranges.
func openAndRestricted() (open, restricted *svc.Route) {
	open = tableOf(svctest.Numbered(0, 3)).Routes()[0]
	restricted = tableOf(svctest.Numbered(1, 2)).Routes()[0]
	restricted.SourceRanges = []netip.Prefix{netip.MustParsePrefix("198.51.100.0/24")}
	return open, restricted
}

// deleteElement takes one element out of a set, as another program might.
func deleteElement(t failer, table, name string) {
	conn := new(nftables.Conn)
	set := &nftables.Set{Table: &nftables.Table{Name: table, Family: nftables.TableFamilyINet}, Name: name}
	elements, err := conn.GetSetElements(set)
	must(t, err)
	must(t, conn.SetDeleteElements(set, []nftables.SetElement{{Key: elements[0].Key}}))
	must(t, conn.Flush())
}

func TestAFrontendThatIsHalfMissingIsNotRecovered(t *testing.T) {
	open, restricted := openAndRestricted()
	for set, table := range map[string]string{
		"restricted4":      "twill",
		"allowed4-24":      "twill",
		"anyone4-slots-2":  "twill-nftables",
		"anyone4-random-2": "twill-nftables",
	} {
		inNode(t, "nftables", func(n *node) {
			must(t, n.open())
			must(t, n.engine.Sync([]*svc.Route{open, restricted}))
			deleteElement(t, table, set)
			if _, err := n.wantRecovered([]*svc.Route{open}); err != nil {
				t.Errorf("without an element of %s: %v", set, err)
			}
		})
	}
}

func TestIPVSRecoversAllButRestrictedFrontendsAfterAFlush(t *testing.T) {
	open, restricted := openAndRestricted()
	inNode(t, "ipvs", func(n *node) {
		must(t, n.open())
		must(t, n.engine.Sync([]*svc.Route{open, restricted}))
		conn := new(nftables.Conn)
		conn.FlushRuleset()
		must(t, conn.Flush())
		_, err := n.wantRecovered([]*svc.Route{open})
		must(t, err)
	})
}
