package main

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// explainArgs replaces cobra's count of a command's arguments by the name of the one that is wrong.
func explainArgs(cmd *cobra.Command) {
	check := cmd.Args
	if check == nil {
		return
	}
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		if check(cmd, args) == nil {
			return nil
		}
		if cmd.HasSubCommands() {
			var names []string
			for _, child := range cmd.Commands() {
				names = append(names, child.Name())
			}
			return fmt.Errorf("unknown command %q for %q; it has %s", args[0], cmd.CommandPath(), strings.Join(names, ", "))
		}
		usage := "usage: " + cmd.Parent().CommandPath() + " " + cmd.Use
		for count := range args {
			// The argument is not quoted, since it may be a token.
			if check(cmd, args[:count]) == nil {
				return fmt.Errorf("too many arguments; %s", usage)
			}
		}
		withoutFlags := regexp.MustCompile(`\[--.*?\]`).ReplaceAllString(cmd.Use, "")
		required := regexp.MustCompile(` [A-Z][A-Z=]*\b`).FindAllString(withoutFlags, -1)
		if len(args) >= len(required) {
			return fmt.Errorf("an argument is missing; %s", usage)
		}
		return fmt.Errorf("%s is missing; %s", strings.TrimSpace(required[len(args)]), usage)
	}
}

// unknownCommand answers a first word that is no command, such as a verb without its noun.
func unknownCommand(root *cobra.Command, word string) error {
	var meant []string
	for _, group := range root.Commands() {
		for _, verb := range group.Commands() {
			if verb.Name() == word || verb.HasAlias(word) {
				meant = append(meant, "`"+group.CommandPath()+" "+word+"`")
			}
		}
		if slices.Contains(group.ValidArgs, word) {
			meant = append(meant, "`"+group.CommandPath()+"`")
		}
	}
	if len(meant) == 0 {
		for _, name := range root.SuggestionsFor(word) {
			meant = append(meant, "`"+root.Name()+" "+name+"`")
		}
	}
	if len(meant) == 0 {
		return fmt.Errorf("unknown command %q", word)
	}
	return fmt.Errorf("unknown command %q; did you mean %s?", word, strings.Join(meant, " or "))
}

// truthOf returns "true" or "false" for each way that people write those, and else "".
func truthOf(word string) string {
	switch strings.ToLower(word) {
	case "true", "yes", "on", "1":
		return "true"
	case "false", "no", "off", "0":
		return "false"
	}
	return ""
}

// withJoinedBooleans turns "--fast-path false" into "--fast-path=false". The parser would turn the
// flag on, and take the word for an argument.
func withJoinedBooleans(root *cobra.Command, args []string) []string {
	cmd, _, err := root.Find(args)
	// What follows the flags of `twill run` is a program, and true is one.
	if err != nil || cmd.Name() == "run" {
		return args
	}
	args = slices.Clone(args)
	for i := 0; i < len(args) && args[i] != "--"; i++ {
		long, isLong := strings.CutPrefix(args[i], "--")
		name, value, joined := strings.Cut(long, "=")
		switch flag := cmd.Flags().Lookup(name); {
		case !isLong || flag == nil:
		case flag.NoOptDefVal == "" && !joined:
			i++ // The next word is its value.
		case flag.NoOptDefVal != "true":
		case truthOf(value) != "":
			args[i] = "--" + name + "=" + truthOf(value)
		case !joined && i+1 < len(args) && truthOf(args[i+1]) != "":
			args = slices.Replace(args, i, i+2, args[i]+"="+truthOf(args[i+1]))
		}
	}
	return args
}

// withDays is a flag for a duration that also takes days and weeks.
type withDays struct{ pflag.Value }

func allowDays(f *pflag.Flag) {
	if f.Value.Type() != "duration" {
		return
	}
	f.Value = withDays{f.Value}
	if f.DefValue == "0s" {
		f.DefValue = "0" // Help leaves this default out.
	}
}

func (d withDays) Set(text string) error {
	length, err := parseDuration(text)
	if err != nil {
		return err
	}
	return d.Value.Set(length.String())
}

func parseDuration(text string) (time.Duration, error) {
	const longest = 100 * 365 * 24 * time.Hour
	wrong := errors.New("want a time with its unit, such as 90s, 15m, 12h, 7d or 2w")
	parts := regexp.MustCompile(`^([0-9.]+w)?([0-9.]+d)?([0-9.].*)?$`).FindStringSubmatch(text)
	if parts == nil || parts[1]+parts[2] == "" {
		length, err := time.ParseDuration(text)
		if err != nil {
			return 0, wrong
		}
		return length, nil
	}
	var total time.Duration
	asHours := strings.NewReplacer("w", "h", "d", "h")
	for i, factor := range []time.Duration{7 * 24, 24, 1} {
		part := parts[i+1]
		if factor > 1 {
			part = asHours.Replace(part)
		}
		length, err := time.ParseDuration(part)
		if part != "" && (err != nil || length > (longest-total)/factor) {
			return 0, wrong
		}
		total += length * factor
	}
	return total, nil
}

// addUsualAliases lets the verbs of other tools list, show and delete.
func addUsualAliases(cmd *cobra.Command) {
	for _, verbs := range [][]string{{"list", "ls"}, {"show", "get", "describe"}, {"delete", "remove", "revoke", "rm"}} {
		if !slices.Contains(verbs, cmd.Name()) {
			continue
		}
		for _, verb := range verbs {
			if verb != cmd.Name() && verb != "revoke" {
				cmd.Aliases = append(cmd.Aliases, verb)
			}
		}
	}
	for _, child := range cmd.Commands() {
		addUsualAliases(child)
	}
}
