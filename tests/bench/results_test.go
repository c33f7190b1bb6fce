package bench

import (
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"twill/internal/lab/labtest"
)

// The variables that steer a comparison. docs/performance.md describes them.
const (
	roundsVariable = "TWILL_BENCH_ROUNDS"
	onlyVariable   = "TWILL_BENCH_ONLY"
	docsVariable   = "TWILL_BENCH_DOCS"
)

func hasFlannel() bool { return os.Getenv("FLANNELD") != "" }

func rounds() int {
	count, _ := strconv.Atoi(os.Getenv(roundsVariable)) // Without a number, each benchmark has its own.
	return count
}

// docs returns the folder to write to. Only a whole comparison replaces the figures there.
func docs() string {
	if !hasFlannel() || os.Getenv(onlyVariable)+os.Getenv(roundsVariable) != "" {
		return ""
	}
	return os.Getenv(docsVariable)
}

type measure struct {
	name, unit   string
	moreIsBetter bool
}

// results holds each round's figure, by contender and measure.
type results struct {
	title      string
	contenders []contender
	measures   []measure
	figures    map[string]map[measure][]float64
}

func (r *results) noter(contender string) func(measure, float64) {
	if r.figures == nil {
		r.figures = map[string]map[measure][]float64{}
	}
	if r.figures[contender] == nil {
		r.figures[contender] = map[measure][]float64{}
	}
	return func(m measure, value float64) {
		if !slices.Contains(r.measures, m) {
			r.measures = append(r.measures, m)
		}
		r.figures[contender][m] = append(r.figures[contender][m], value)
	}
}

// gains returns, for each round and in order, how many times better one contender was than another.
func (r *results) gains(ours, theirs string, m measure) (gains []float64) {
	for round, other := range r.figures[theirs][m] {
		if gain := r.figures[ours][m][round] / other; m.moreIsBetter {
			gains = append(gains, gain)
		} else {
			gains = append(gains, 1/gain)
		}
	}
	slices.Sort(gains)
	return gains
}

// rounded has three significant digits, or no decimals.
func rounded(value float64) string {
	return strconv.FormatFloat(value, 'f', max(0, min(2, 2-int(math.Floor(math.Log10(value))))), 64)
}

// tables returns the medians, and then the ratios, in Markdown.
func (r *results) tables() string {
	var medians, ratios strings.Builder
	for _, m := range r.measures {
		fmt.Fprintf(&medians, " | %s, %s", m.name, m.unit)
		fmt.Fprintf(&ratios, " | %s", m.name)
	}
	rule := " |\n" + strings.Repeat("|---", len(r.measures)+1) + "|\n"
	medians.WriteString(rule)
	ratios.WriteString(rule)
	row := func(to *strings.Builder, title string, cell func(measure) string) {
		to.WriteString("| " + title)
		for _, m := range r.measures {
			to.WriteString(" | " + cell(m))
		}
		to.WriteString(" |\n")
	}
	compare := func(ours, theirs string) {
		if r.figures[theirs] != nil {
			row(&ratios, ours+" / "+theirs, func(m measure) string {
				gains := r.gains(ours, theirs, m)
				return fmt.Sprintf("**%s** (%s–%s)", rounded(median(gains)), rounded(gains[len(gains)/4]), rounded(gains[len(gains)-1-len(gains)/4]))
			})
		}
	}
	for _, c := range r.contenders {
		row(&medians, c.name, func(m measure) string { return rounded(median(r.figures[c.name][m])) })
		compare(c.name, c.peer)
	}
	for _, c := range r.contenders {
		if strings.Contains(c.name, "vxlan") {
			compare(c.name, bare)
		}
	}
	return "| Medians" + medians.String() + "\n| Times better" + ratios.String()
}

// publish prints the tables, and puts them between the two comments with their title in the docs.
func (r *results) publish(b *testing.B) {
	fmt.Printf("\n%s; IPv4, nftables engine.\n%s", r.title, r.tables())
	if !hasFlannel() {
		fmt.Println("Set FLANNELD and FLANNEL_CNI to compare with flannel.")
	}
	if docs() == "" {
		return
	}
	path, mark := filepath.Join(docs(), "performance.md"), "<!-- "+r.title+" -->\n"
	text, err := os.ReadFile(path)
	labtest.Check(b, err)
	parts := strings.Split(string(text), mark)
	if len(parts) != 3 {
		b.Fatalf("%s must have %s twice", path, mark)
	}
	parts[1] = "\n" + r.tables() + "\n"
	labtest.Check(b, os.WriteFile(path, []byte(strings.Join(parts, mark)), 0o644))
}

// publishChart draws a panel of bars for each of three measures.
func (r *results) publishChart(b *testing.B) {
	if docs() == "" {
		return
	}
	const names, panel, longest, row, top = 120, 250, 190, 22, 34
	shown := []measure{oneStream, roundTrip, datagrams}
	var svg strings.Builder
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="12">`+"\n", names+panel*len(shown), top+row*len(r.contenders)+8)
	svg.WriteString(`<rect width="100%" height="100%" fill="white"/>` + "\n")
	for column, m := range shown {
		x, most := names+panel*column, 0.0
		for _, c := range r.contenders {
			most = max(most, median(r.figures[c.name][m]))
		}
		fmt.Fprintf(&svg, `<text x="%d" y="20" font-weight="bold">%s, %s (%s is better)</text>`+"\n", x, m.name, m.unit, map[bool]string{true: "more", false: "less"}[m.moreIsBetter])
		for i, c := range r.contenders {
			y, value := top+row*i, median(r.figures[c.name][m])
			if column == 0 {
				fmt.Fprintf(&svg, `<text x="%d" y="%d" text-anchor="end">%s</text>`+"\n", names-8, y+12, c.name)
			}
			width, colour := int(value/most*longest), map[bool]string{true: "#999999", false: "#1f6fb2"}[c.peer == ""]
			fmt.Fprintf(&svg, `<rect x="%d" y="%d" width="%d" height="16" fill="%s"/><text x="%d" y="%d">%s</text>`+"\n", x, y, width, colour, x+width+4, y+12, rounded(value))
		}
	}
	labtest.Check(b, os.WriteFile(filepath.Join(docs(), "performance.svg"), []byte(svg.String()+"</svg>\n"), 0o644))
}
