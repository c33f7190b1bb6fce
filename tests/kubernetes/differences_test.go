package kubernetes

import (
	"errors"
	"io/fs"
	"os"
	"slices"
	"strings"
	"testing"

	"twill/internal/lab/labtest"
)

// A cell is the words that a column of the docs' table allows.
type cell []string

func (c cell) has(word string) bool { return slices.Contains(c, word) || slices.Contains(c, "any") }

// A difference is a row of the table of probes in the docs.
type difference struct {
	line string

	engines, kinds, endpoints, clients, addresses, kubeProxy, twill cell
}

func (d difference) covers(engine string, p probe, kubeProxy, twill string) bool {
	return d.engines.has(engine) && d.kinds.has(p.kind) && d.endpoints.has(p.endpoint) && d.clients.has(p.client) &&
		d.addresses.has(p.address) && d.kubeProxy.has(kubeProxy) && d.twill.has(twill)
}

func readDifferences(t *testing.T) (rows []difference) {
	const (
		page   = "docs/reference/kubernetes.md"
		header = "| Difference | Engine | Service | Endpoint | Client | Address | kube-proxy | Twill |\n"
	)
	text, err := os.ReadFile("../../" + page)
	if errors.Is(err, fs.ErrNotExist) {
		// In the virtual machine, a test starts in the repository's root.
		text, err = os.ReadFile(page)
	}
	labtest.Check(t, err)
	before, table, found := strings.Cut(string(text), header)
	if !found {
		t.Fatalf("%s has no table that starts with %s", page, header)
	}
	table, _, _ = strings.Cut(table, "\n\n")
	for _, line := range strings.Split(strings.TrimSpace(table), "\n")[1:] {
		var cells []cell
		for column := range strings.SplitSeq(strings.Trim(line, "|"), "|") {
			cells = append(cells, strings.Fields(strings.ReplaceAll(column, ",", " ")))
		}
		if len(cells) != 8 || len(cells[0]) != 1 || !strings.Contains(before, "\n| "+cells[0][0]+" |") {
			t.Fatalf("this row lacks a column, or names no difference that is explained above it: %s", line)
		}
		rows = append(rows, difference{line, cells[1], cells[2], cells[3], cells[4], cells[5], cells[6], cells[7]})
	}
	return rows
}
