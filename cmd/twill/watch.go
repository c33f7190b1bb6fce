package main

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"
)

const watchInterval = time.Second

// watchable gives a command --watch. On a terminal that redraws the screen; elsewhere it prints the
// output again each time that it differs. A failure is shown, and tried again.
func watchable(cmd *cobra.Command) *cobra.Command {
	watch, once := cmd.Flags().BoolP("watch", "w", false, "keep showing it as it changes, until interrupted"), cmd.RunE
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if !*watch {
			return once(cmd, args)
		}
		out, clearScreen := cmd.OutOrStdout(), ""
		if file, ok := out.(*os.File); ok && term.IsTerminal(int(file.Fd())) {
			clearScreen = "\x1b[H\x1b[2J"
		}
		ctx := cmd.Context()
		for shown := ""; ; {
			cmd.SetContext(ctx) // A daemon that was frozen in the last round is asked again.
			var text bytes.Buffer
			cmd.SetOut(&text)
			to, err := out, once(cmd, args)
			if cmd.Context().Err() != nil {
				return nil //nolint:nilerr // An interrupt is how a watch ends.
			}
			if _, isStatus := errors.AsType[exitStatus](err); errors.As(err, new(usageError)) {
				return err
			} else if err != nil && !isStatus {
				text.Reset()
				to = cmd.ErrOrStderr()
				fmt.Fprintln(&text, "twill:", printable(shortened(err.Error())))
			}
			if text.String() != shown {
				if _, err := io.WriteString(to, clearScreen+text.String()); err != nil {
					return err
				}
				shown = text.String()
			}
			select {
			case <-cmd.Context().Done():
				return nil
			case <-time.After(watchInterval):
			}
		}
	}
	return cmd
}
