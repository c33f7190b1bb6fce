package main

import (
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// outputFormat is a value of -o.
type outputFormat string

const (
	formatText outputFormat = "text"
	formatJSON outputFormat = "json"
)

// outputFlag is -o, limited to the formats that its command has.
type outputFlag struct {
	format  outputFormat
	allowed []string
}

// addOutputFlag adds -o with text, json and any further formats.
func addOutputFlag(flags *pflag.FlagSet, further ...outputFormat) *outputFlag {
	o := &outputFlag{format: formatText, allowed: []string{string(formatText), string(formatJSON)}}
	for _, format := range further {
		o.allowed = append(o.allowed, string(format))
	}
	flags.VarP(o, "output", "o", "one of "+strings.Join(o.allowed, ", "))
	return o
}

func (o *outputFlag) String() string { return string(o.format) }
func (o *outputFlag) Type() string   { return "format" }

func (o *outputFlag) Set(value string) error {
	if !slices.Contains(o.allowed, value) {
		return fmt.Errorf("use one of %s", strings.Join(o.allowed, ", "))
	}
	o.format = outputFormat(value)
	return nil
}

func printJSON[T any](w io.Writer, value T) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
}

// printAs writes a listing as -o asks.
func printAs[T any](cmd *cobra.Command, output *outputFlag, value T, rows [][]string) error {
	if output.format == formatJSON {
		return printJSON(cmd.OutOrStdout(), value)
	}
	return printTable(cmd.OutOrStdout(), rows)
}

// printTable writes rows in aligned columns.
func printTable(w io.Writer, rows [][]string) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		cells := make([]string, len(row))
		for i, cell := range row {
			cells[i] = printable(cell)
		}
		if _, err := fmt.Fprintln(table, strings.Join(cells, "\t")); err != nil {
			return err
		}
	}
	return table.Flush()
}

// show writes a value as -o asks: as JSON, or as draw puts it on a page.
func show[T any](cmd *cobra.Command, output *outputFlag, value T, draw func(*page)) error {
	if output.format == formatJSON {
		return printJSON(cmd.OutOrStdout(), value)
	}
	var p page
	draw(&p)
	return p.writeTo(cmd.OutOrStdout())
}

// printable quotes text that a terminal would act on, since names come from users and the store.
func printable(text string) string {
	if strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsPrint(r) || r == unicode.ReplacementChar }) {
		return strconv.Quote(text)
	}
	return text
}

// shortened cuts the middle out of any word, and then any message, that is too long to read. Errors
// quote their input, which may be megabytes, and the cause and the remedy stand around it.
func shortened(message string) string {
	const longestWord, longestMessage = 300, 2000
	cut := func(text string, longest int) string {
		if len(text) <= longest {
			return text
		}
		kept := longest / 4
		head, tail := strings.ToValidUTF8(text[:kept], ""), strings.ToValidUTF8(text[len(text)-kept:], "")
		return fmt.Sprintf("%s[%d bytes left out]%s", head, len(text)-len(head)-len(tail), tail)
	}
	var words strings.Builder
	for word := range strings.SplitAfterSeq(message, " ") {
		words.WriteString(cut(word, longestWord))
	}
	return cut(words.String(), longestMessage)
}

// warnf tells the user of something that does not stop the command.
func warnf(cmd *cobra.Command, format string, args ...any) {
	cmd.PrintErrln("twill:", printable(shortened(fmt.Sprintf(format, args...))))
}

// joined writes a list for a table cell.
func joined[T fmt.Stringer](values []T) string {
	if len(values) == 0 {
		return "-"
	}
	texts := make([]string, len(values))
	for i, value := range values {
		texts[i] = value.String()
	}
	return strings.Join(texts, ",")
}
