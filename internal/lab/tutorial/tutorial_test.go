package tutorial

import (
	"slices"
	"testing"
)

func TestSteps(t *testing.T) {
	const page = "```sh\n$ not run\n```\n```console\nnode-1$ cat <<END\n> a\n> END\na\n$ true\n```\n"
	want := []Step{{Host: "node-1", Command: "cat <<END\na\nEND\n", Output: "a\n"}, {Command: "true\n"}}
	if got := Steps(page); !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestShows(t *testing.T) {
	for _, c := range []struct {
		page, output string
		want         bool
	}{
		{"", "", true},
		{"", "error", false},
		{"web  10.96... ready\n...\n", "web 10.96.0.1\tready\nand more\n", true},
		{"Hello\n", "Hello\nerror\n", false},
		{"10.96\n", "10x96\n", false},
	} {
		if got := (Step{Output: c.page}).Shows(c.output); got != c.want {
			t.Errorf("%q shows %q: %t", c.page, c.output, got)
		}
	}
}

func FuzzSteps(f *testing.F) {
	f.Add("```console\n$ echo a\na\n```")
	f.Fuzz(func(t *testing.T, page string) {
		for _, s := range Steps(page) {
			if s.Command == "" {
				t.Fatalf("a step has no command: %q", s)
			}
		}
	})
}
