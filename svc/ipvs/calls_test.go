package ipvs_test

import (
	"fmt"
	"testing"
	"time"

	"twill/internal/lab/labtest"
	"twill/internal/lab/svctest"
	"twill/internal/linux/bridge"
	"twill/svc"
	"twill/svc/ipvs"
)

func TestMain(m *testing.M) { labtest.Main(m) }

// countCalls returns the reads and writes of each step in the life of a node with some services of
// five endpoints, and one of many. A step includes the end of any drain that it starts.
func countCalls(t testing.TB, services, many int) (report string) {
	labtest.NeedEngine(t, "ipvs")
	node, table, dir := svctest.Node(), svc.NewTable(), t.TempDir()
	node.Subnets = node.Subnets[:1]
	set := func(s svc.Service) { table.Set(s.ID(), s.Created, s.Routes(node)) }
	for n := range services {
		set(svctest.Numbered(n, 5))
	}
	set(svctest.Numbered(services, many))
	table.Changes()

	labtest.Check(t, labtest.Namespace(t).Do(func() error {
		_, err := bridge.Ensure(node.Subnets, 1400, nil)
		labtest.Check(t, err)
		var (
			engine *ipvs.Engine
			calls  *ipvs.Calls
			now    = time.Now()
		)
		step := func(name string, err error) {
			now = now.Add(time.Hour)
			labtest.Check(t, err)
			labtest.Check(t, engine.Tend(now))
			report += fmt.Sprintf("%s: %d reads, %d writes\n", name, calls.Reads, calls.Writes)
			calls.Reads, calls.Writes = 0, 0
		}
		for _, name := range []string{"cold start", "restart"} {
			engine = newEngine(t, node, dir)
			calls = engine.CountCalls()
			step(name, engine.Sync(table.Routes()))
		}
		for _, s := range []svc.Service{svctest.Numbered(0, 5), svctest.Numbered(services, many)} {
			count := len(s.Endpoints)
			for _, edit := range svctest.Edits(0) {
				s.Endpoints = edit.Apply(s.Endpoints)
				set(s)
				step(fmt.Sprintf("%s among %d", edit.Name, count), engine.Update(table.Changes()))
			}
		}
		return nil
	}))
	return report
}

func TestCallsAreInProportionToTheChange(t *testing.T) {
	const want = `cold start: 2 reads, 152 writes
restart: 23 reads, 0 writes
add among 5: 0 reads, 1 writes
replace among 5: 1 reads, 3 writes
remove among 5: 1 reads, 2 writes
add among 30: 0 reads, 1 writes
replace among 30: 1 reads, 3 writes
remove among 30: 1 reads, 2 writes
`
	if got := countCalls(t, 20, 30); got != want {
		t.Errorf("got:\n%swant:\n%s", got, want)
	}
}

func BenchmarkCalls(b *testing.B) {
	for _, services := range []int{1000, 10_000, 30_000} {
		fmt.Printf("\nNetlink calls to IPVS with %d services of five endpoints, and one of 1,000.\n%s", services, countCalls(b, services, 1000))
	}
}
