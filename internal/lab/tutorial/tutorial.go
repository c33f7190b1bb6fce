// Package tutorial follows the manual's tutorials, so that they stay true.
package tutorial

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"twill/internal/lab/labtest"
)

// A Step is a command of a console block, with the output that the page shows for it.
type Step struct {
	// Host is the name before the prompt's dollar sign, if there is one.
	Host    string
	Command string
	Output  string
}

var (
	block  = regexp.MustCompile("(?s)```console\n(.*?)```")
	prompt = regexp.MustCompile(`^([\w-]*)\$ (.*)`)
)

// Steps returns those of a page. A line that starts with "> " continues a command.
func Steps(page string) (steps []Step) {
	for _, b := range block.FindAllStringSubmatch(page, -1) {
		for line := range strings.Lines(b[1]) {
			if m := prompt.FindStringSubmatch(line); m != nil {
				steps = append(steps, Step{Host: m[1], Command: m[2] + "\n"})
			} else if len(steps) == 0 {
				continue
			} else if more, continues := strings.CutPrefix(line, "> "); continues {
				steps[len(steps)-1].Command += more
			} else {
				steps[len(steps)-1].Output += line
			}
		}
	}
	return steps
}

// Shows reports whether the page is true to some output. Three dots stand for any text, and all white space is alike.
func (s Step) Shows(output string) bool {
	var pieces []string
	for piece := range strings.SplitSeq(s.Output, "...") {
		pieces = append(pieces, regexp.QuoteMeta(squeezed(piece)))
	}
	return regexp.MustCompile("^" + strings.Join(pieces, ".*") + "$").MatchString(squeezed(output))
}

func squeezed(text string) string { return strings.Join(strings.Fields(text), " ") }

// Follow runs a page's commands in turn. A reader types more slowly than a test, so each is repeated until it prints
// what the page says.
func Follow(t *testing.T, path string, run func(Step) (output string)) {
	t.Helper()
	page, err := os.ReadFile(path)
	labtest.Check(t, err)
	steps := Steps(string(page))
	if len(steps) == 0 {
		t.Fatalf("%s has no commands", path)
	}
	for _, s := range steps {
		labtest.Eventually(t, func() error {
			output := run(s)
			if !s.Shows(output) {
				return fmt.Errorf("%s$ %sprints\n%s\nand the page says\n%s", s.Host, s.Command, output, s.Output)
			}
			t.Logf("%s$ %s%s", s.Host, s.Command, output)
			return nil
		})
	}
}
