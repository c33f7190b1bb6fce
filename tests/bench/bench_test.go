// Package bench measures twill against flannel, and against itself at other sizes, in one run. Each
// benchmark prints a table, so it is run once: go test -bench . -benchtime 1x.
package bench

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"text/tabwriter"

	"twill/internal/lab/labtest"
)

func TestMain(m *testing.M) { labtest.Main(m) }

func median[T cmp.Ordered](values []T) T { return slices.Sorted(slices.Values(values))[len(values)/2] }

// A table prints rows of tab-separated cells.
type table struct{ *tabwriter.Writer }

func newTable(title string) table {
	fmt.Printf("\n%s\n", title)
	return table{tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)}
}

func (t table) row(format string, args ...any) { _, _ = fmt.Fprintf(t, format+"\n", args...) }

// memory returns what a process has resident, and the most that it has had, in KiB.
func memory(b *testing.B, pid int) (resident, peak int) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	labtest.Check(b, err)
	for line := range strings.Lines(string(status)) {
		_, _ = fmt.Sscanf(line, "VmRSS: %d", &resident)
		_, _ = fmt.Sscanf(line, "VmHWM: %d", &peak)
	}
	return resident, peak
}
