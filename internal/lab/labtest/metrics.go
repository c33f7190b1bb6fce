package labtest

import (
	"strconv"
	"strings"
	"testing"

	"twill/internal/lab"
	"twill/internal/node/localapi"
)

// Metric returns the sum of a daemon's series that start with a text.
func Metric(t testing.TB, n *lab.Node, start string) (sum float64) {
	t.Helper()
	text, err := localapi.GetText(Context(t), n.Paths.Socket(), localapi.PathMetrics)
	Check(t, err)
	found := false
	for line := range strings.Lines(string(text)) {
		if words := strings.Fields(line); strings.HasPrefix(line, start) {
			value, err := strconv.ParseFloat(words[len(words)-1], 64)
			Check(t, err)
			sum, found = sum+value, true
		}
	}
	if !found {
		t.Fatalf("%s has no metric %s", n.Name, start)
	}
	return sum
}
