package main

import (
	"io"
	"strings"
	"unicode/utf8"
)

// columns is the width that every explanation fits in.
const columns = 80

// A page is text for people, which is broken to fit the columns.
type page struct{ strings.Builder }

func (p *page) writeTo(w io.Writer) error {
	_, err := io.WriteString(w, p.String())
	return err
}

func width(text string) int { return utf8.RuneCountInString(text) }

func spaces(count int) string { return strings.Repeat(" ", count) }

// flow writes words after a lead, and on further lines after an indent. A line that goes on ends in tail.
func (p *page) flow(lead, indent, tail string, words []string) {
	line := lead
	for i, word := range words {
		if word = printable(word); i > 0 && width(line)+1+width(word)+len(tail) > columns {
			p.WriteString(line + tail + "\n")
			line = indent
		} else if i > 0 {
			line += " "
		}
		line += word
	}
	p.WriteString(strings.TrimRight(line, " ") + "\n")
}

// say writes a paragraph, whose first line has a lead.
func (p *page) say(lead, text string) { p.flow(lead, spaces(width(lead)), "", strings.Fields(text)) }

// command writes one so that it can be pasted. A quoted word may have spaces, so such a command is not broken.
func (p *page) command(indent int, text string) {
	words := strings.Fields(text)
	if strings.Contains(text, "'") {
		words = []string{text}
	}
	p.flow(spaces(indent)+"$ ", spaces(indent+4), ` \`, words)
}

// table aligns rows. The last cell of each is broken to fit, and starts on a line of its own where the
// others leave it too little room. A row of one cell is a note on the row above.
func (p *page) table(rows [][]string) {
	const gap, leastRoom, noteIndent = 2, 16, 4
	var widths []int
	for _, row := range rows {
		for i, cell := range row[:len(row)-1] {
			if i == len(widths) {
				widths = append(widths, 0)
			}
			widths[i] = max(widths[i], width(printable(cell))+gap)
		}
	}
	for _, row := range rows {
		lead, last := "", printable(row[len(row)-1])
		for i, cell := range row[:len(row)-1] {
			if cell = printable(cell); width(lead)+width(cell) > columns {
				p.WriteString(strings.TrimRight(lead, " ") + "\n")
				lead = spaces(noteIndent)
			}
			lead += cell + spaces(widths[i]-width(cell))
		}
		if len(row) == 1 {
			lead = spaces(noteIndent)
		} else if room := columns - width(lead); room < min(width(last), leastRoom) || room < longestWord(last) {
			p.WriteString(strings.TrimRight(lead, " ") + "\n")
			lead = spaces(noteIndent)
		}
		p.say(lead, last)
	}
}

func longestWord(text string) (longest int) {
	for word := range strings.FieldsSeq(text) {
		longest = max(longest, width(word))
	}
	return longest
}

// printFitted writes rows in aligned columns that fit the page.
func printFitted(w io.Writer, rows [][]string) error {
	var p page
	p.table(rows)
	return p.writeTo(w)
}
