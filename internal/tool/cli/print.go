package cli

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/rivo/uniseg"
	"golang.org/x/term"
)

// JSON prints a result as indented JSON.
func JSON[T any](w io.Writer, result T) error {
	enc := json.NewEncoder(w)
	enc.SetIndent("", "  ")
	enc.SetEscapeHTML(false)
	return enc.Encode(result)
}

// Safe escapes whatever in text a terminal would obey rather than show, line
// ends included. Use it on all text from users, files and peers.
func Safe(text string) string {
	var safe strings.Builder
	for len(text) > 0 {
		r, n := utf8.DecodeRuneInString(text)
		if unicode.IsGraphic(r) && (r != utf8.RuneError || n > 1) {
			safe.WriteString(text[:n])
		} else {
			safe.WriteString(strings.Trim(strconv.Quote(text[:n]), `"`))
		}
		text = text[n:]
	}
	return safe.String()
}

// SafeLines is Safe for text whose line ends are meant.
func SafeLines(text string) string {
	lines := strings.Split(text, "\n")
	for i, line := range lines {
		lines[i] = Safe(line)
	}
	return strings.Join(lines, "\n")
}

// IsTerminal reports whether w is a terminal that understands escape sequences.
func IsTerminal(w io.Writer) bool {
	f, ok := w.(*os.File)
	return ok && term.IsTerminal(int(f.Fd())) && os.Getenv("TERM") != "dumb"
}

// A Style is a way to stress text on a terminal.
type Style string

// The styles, named for what they tell.
const (
	Plain   Style = ""
	Bold    Style = "1"
	Faint   Style = "2"
	Bad     Style = "31"
	Good    Style = "32"
	Warning Style = "33"
)

// Styled is text with a style, which a Table takes as a cell.
type Styled struct {
	Style Style
	Text  string
}

// Paint returns text in the style if w is a terminal and NO_COLOR is not set,
// and else as it is.
func (s Style) Paint(w io.Writer, text string) string {
	if s == Plain || os.Getenv("NO_COLOR") != "" || !IsTerminal(w) {
		return text
	}
	return "\x1b[" + string(s) + "m" + text + "\x1b[0m"
}

// A Table aligns rows in columns.
type Table struct {
	Indent string // precedes every line
	rows   [][]Styled
	right  map[int]bool
}

// NewTable starts a table, with a heading for each column or with none. A
// heading that begins with ">" aligns its column to the right.
func NewTable(headings ...string) *Table {
	t := &Table{right: map[int]bool{}}
	if len(headings) > 0 {
		row := make([]Styled, len(headings))
		for i, heading := range headings {
			heading, t.right[i] = strings.CutPrefix(heading, ">")
			row[i] = Styled{Bold, heading}
		}
		t.rows = append(t.rows, row)
	}
	return t
}

// Row adds a row. Cells are Styled or are formatted as by fmt.Sprint; the table
// makes them Safe.
func (t *Table) Row(cells ...any) {
	row := make([]Styled, len(cells))
	for i, cell := range cells {
		styled, ok := cell.(Styled)
		if !ok {
			styled.Text = fmt.Sprint(cell)
		}
		row[i] = Styled{styled.Style, Safe(styled.Text)}
	}
	t.rows = append(t.rows, row)
}

// Print writes the table.
func (t *Table) Print(w io.Writer) error {
	_, err := io.WriteString(w, t.Render(w))
	return err
}

// Render returns what Print would write to w.
func (t *Table) Render(w io.Writer) string {
	widths := map[int]int{}
	for _, row := range t.rows {
		for i, cell := range row {
			widths[i] = max(widths[i], uniseg.StringWidth(cell.Text))
		}
	}
	var out strings.Builder
	for _, row := range t.rows {
		cells := make([]string, len(row))
		for i, cell := range row {
			padding := strings.Repeat(" ", widths[i]-uniseg.StringWidth(cell.Text))
			if text := cell.Style.Paint(w, cell.Text); t.right[i] {
				cells[i] = padding + text
			} else {
				cells[i] = text + padding
			}
		}
		out.WriteString(strings.TrimRight(t.Indent+strings.Join(cells, "  "), " ") + "\n")
	}
	return out.String()
}
