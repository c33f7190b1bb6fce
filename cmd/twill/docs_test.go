package main

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"twill/internal/lab/promise"
)

const repository = "../../"

func readPage(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(repository, path))
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

// pages returns the text of every page, by its path in the repository.
func pages(t *testing.T) map[string]string {
	all := map[string]string{"README.md": readPage(t, "README.md"), "CONTRIBUTING.md": readPage(t, "CONTRIBUTING.md")}
	if err := fs.WalkDir(os.DirFS(repository), "docs", func(path string, _ fs.DirEntry, err error) error {
		if filepath.Ext(path) == ".md" {
			all[path] = readPage(t, path)
		}
		return err
	}); err != nil {
		t.Fatal(err)
	}
	return all
}

func withDescendants(cmd *cobra.Command) []*cobra.Command {
	all := []*cobra.Command{cmd}
	for _, child := range cmd.Commands() {
		all = append(all, withDescendants(child)...)
	}
	return all
}

func TestDocsHaveEveryDaemonFlagWithItsDefault(t *testing.T) {
	page := readPage(t, "docs/reference/daemon.md")
	newDaemonCommand().Flags().VisitAll(func(f *pflag.Flag) {
		rows := regexp.MustCompile("(?m)^.*`--"+f.Name+"`.*$").FindAllString(page, -1)
		shown := strings.Trim(f.DefValue, "[]")
		if !slices.ContainsFunc(rows, func(row string) bool { return f.Hidden || shown == "false" || strings.Contains(row, shown) }) {
			t.Errorf("--%s, with the default %q, is documented as %q", f.Name, f.DefValue, rows)
		}
	})
}

func TestDocsNameOnlyCommandsAndFlagsThatExist(t *testing.T) {
	root, anywhere := newRoot(), pflag.NewFlagSet("", pflag.ContinueOnError)
	root.InitDefaultHelpCmd()
	for _, cmd := range withDescendants(root) {
		cmd.InitDefaultHelpFlag()
		anywhere.AddFlagSet(cmd.Flags())
	}
	commandLine := regexp.MustCompile("(?m)(?:`|^ *|sudo |\\$ |-- )twill ([^`|&\n]*)")
	flagName := regexp.MustCompile(`--([a-z][a-z0-9_-]*[a-z0-9])\b(-\*)?`)
	for path, page := range pages(t) {
		check := func(text string, flags *pflag.FlagSet) {
			for _, m := range flagName.FindAllStringSubmatch(text, -1) {
				if flags.Lookup(m[1]) == nil && m[2] == "" {
					t.Errorf("%s: there is no --%s for %q", path, m[1], text)
				}
			}
		}
		for _, text := range regexp.MustCompile("`--[^`]*").FindAllString(page, -1) {
			check(text, anywhere)
		}
		for _, m := range commandLine.FindAllStringSubmatch(page, -1) {
			own, _, _ := strings.Cut(m[1], " -- ")
			cmd, rest, _ := root.Find(strings.Fields(own)) // An unknown command is left in rest.
			if cmd.HasSubCommands() && len(rest) > 0 && regexp.MustCompile(`^[a-z]+$`).MatchString(rest[0]) {
				t.Errorf("%s: there is no command for %q", path, m[0])
			}
			check(own, cmd.Flags())
		}
	}
}

func TestDocsLinksLeadSomewhere(t *testing.T) {
	all, linked := pages(t), map[string]bool{"README.md": true, "docs/README.md": true}
	for path, page := range all {
		for _, m := range regexp.MustCompile(`\]\(([^)#]*)#?([^)]*)\)`).FindAllStringSubmatch(page, -1) {
			target := path
			if m[1] != "" {
				target = filepath.Join(filepath.Dir(path), m[1])
			}
			if _, err := os.Stat(repository + target); err != nil {
				t.Errorf("%s: %v", path, err)
			} else if m[2] != "" && !slices.Contains(anchors(all[target]), m[2]) {
				t.Errorf("%s: %s has no heading for #%s", path, target, m[2])
			}
			linked[target] = linked[target] || path == "docs/README.md"
		}
	}
	for path := range all {
		if !linked[path] {
			t.Errorf("the index lacks %s", path)
		}
	}
}

// anchors returns the names that a git host gives to a page's headings.
func anchors(page string) (names []string) {
	for _, m := range regexp.MustCompile(`(?m)^#+ (.*)`).FindAllStringSubmatch(page, -1) {
		names = append(names, strings.ReplaceAll(regexp.MustCompile(`[^\w -]`).ReplaceAllString(strings.ToLower(m[1]), ""), " ", "-"))
	}
	return names
}

func TestDocsHaveEveryFinding(t *testing.T) {
	codes := func(path, pattern string) (found []string) {
		for _, m := range regexp.MustCompile(pattern).FindAllStringSubmatch(readPage(t, path), -1) {
			found = append(found, m[1])
		}
		return slices.Sorted(slices.Values(found))
	}
	want, have := codes("internal/diagnose/finding.go", `Code = "(.*)"`), codes("docs/reference/findings.md", "(?m)^\\| `([^`]*)`")
	if len(want) == 0 || !slices.Equal(want, have) {
		t.Errorf("the code has\n%v\nand the page has\n%v", want, have)
	}
}

const commandsPreface = "# The command line\n\n" +
	"This page is made from the program's own help.\n\n" +
	"- Every flag can also be set in the environment, as `TWILL_STATE_DIR` sets `--state-dir`.\n" +
	"- A duration takes the units `s`, `m`, `h`, `d` and `w`, as in `90s` or `1d12h`. A switch may be followed by `true` or `false`.\n" +
	"- `ls` stands for `list`, and `rm` stands for `delete`, `remove` and `revoke`.\n" +
	"- The exit status is 0 for success, 1 for a failure or a finding, and 2 for wrong usage.\n\n" +
	"A command that works on the cluster uses the credential in the state folder, or else the etcd settings of the node's daemon.\n" +
	"Only root may read either. If you give it any `--etcd-*` flag, it uses its flags alone. A command gives up on a daemon that has\n" +
	"not answered at all within 5 seconds.\n"

func TestDocsHaveTheCommandLine(t *testing.T) {
	const path = "docs/reference/commands.md"
	var page strings.Builder
	page.WriteString(commandsPreface)
	for _, cmd := range withDescendants(newRoot()) {
		if !cmd.Hidden {
			fmt.Fprintf(&page, "\n## %s\n\n```text\n", cmd.CommandPath())
			cmd.SetOut(&page)
			if err := cmd.Help(); err != nil {
				t.Fatal(err)
			}
			page.WriteString("```\n")
		}
	}
	if promise.Recording() {
		if err := os.WriteFile(repository+path, []byte(page.String()), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	if readPage(t, path) != page.String() {
		t.Errorf("%s is out of date; run this test with TWILL_TEST_RECORD=1", path)
	}
}
