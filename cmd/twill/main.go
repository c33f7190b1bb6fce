// Command twill runs a node of the container network, and manages and explains the cluster.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"twill/internal/provision/setup"
)

// The exit statuses, beside 0.
const (
	statusFailure = 1
	statusUsage   = 2
)

// usageError is a mistake in the command line that only the command itself could see.
type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// exitStatus ends the program with that status and no further message.
type exitStatus int

func (s exitStatus) Error() string { return fmt.Sprintf("exit status %d", int(s)) }

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	status := execute(ctx, newRoot(), os.Args[1:])
	stop()
	os.Exit(status)
}

// execute runs a command line and returns its exit status.
func execute(ctx context.Context, root *cobra.Command, args []string) int {
	// Whatever fails before a command's own code starts is wrong usage.
	started := false
	prepare(root, &started)
	root.SetArgs(withJoinedBooleans(root, withTwoDashes(root, args)))
	cmd, err := root.ExecuteContextC(ctx)
	if err == nil {
		return 0
	}
	if status, ok := errors.AsType[exitStatus](err); ok {
		return int(status)
	}
	if cmd == root && len(args) > 0 && !strings.HasPrefix(args[0], "-") {
		err = unknownCommand(root, args[0])
	}
	printError(root, err)
	if !started || errors.As(err, new(usageError)) || errors.As(err, new(setup.FlagError)) {
		root.PrintErrf("See '%s --help'.\n", cmd.CommandPath())
		return statusUsage
	}
	return statusFailure
}

func printError(cmd *cobra.Command, err error) {
	const mostLines = 100
	lines := strings.SplitN(err.Error(), "\n", mostLines+1)
	if len(lines) > mostLines {
		lines[mostLines] = fmt.Sprintf("and %d more lines", 1+strings.Count(lines[mostLines], "\n"))
	}
	for _, line := range lines {
		cmd.PrintErrln("twill:", printable(shortened(strings.ReplaceAll(line, "\t", " "))))
	}
	if advice := daemonAdvice(err); advice != "" {
		cmd.PrintErrln(advice)
	}
}

// interruptible returns as soon as the context ends, and leaves the work to the program's exit. It is
// for reading and parsing input, which take no context.
func interruptible[T any](ctx context.Context, work func() (T, error)) (T, error) {
	var (
		value, none T
		done        = make(chan error, 1)
	)
	go func() {
		var err error
		value, err = work()
		done <- err
	}()
	select {
	case err := <-done:
		return value, err
	case <-ctx.Done():
		return none, errors.New("interrupted; nothing was changed")
	}
}

// prepare makes every command note that it started and explain wrong usage, and every group refuse an
// unknown member.
func prepare(cmd *cobra.Command, started *bool) {
	run := cmd.RunE
	if run == nil && cmd.HasParent() {
		cmd.Args = cobra.NoArgs
		run = func(cmd *cobra.Command, _ []string) error { return cmd.Help() }
	}
	explainArgs(cmd)
	cmd.Flags().VisitAll(allowDays)
	if run != nil {
		cmd.RunE = func(cmd *cobra.Command, args []string) error {
			*started = true
			return run(cmd, args)
		}
	}
	for _, child := range cmd.Commands() {
		prepare(child, started)
	}
}
