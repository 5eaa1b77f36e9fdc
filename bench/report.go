package main

import (
	"cmp"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// A section is one table of a page, with its chart.
type section struct {
	name string
	rows []row
	// heads name the columns of a row's work, ours and peer.
	heads [3]string
	chart string // its title; none if empty
	// page is the file, from the folder of the docs; performance.md if empty.
	page string
	// brief leaves out the range of the rounds.
	brief bool
}

// A row compares two series of the same rounds, or states one.
type row struct {
	work     string
	ours     series
	peerName string
	peer     series // zero for none
	unit     string // as printed
	// cost is set where less is better.
	cost bool
}

// outcome is a row, measured.
type outcome struct {
	row
	got, against summary
	ratio        float64 // ours/peer; 0 without one
	skipped      bool
}

func (r row) measure(results samples) outcome {
	ours, peer := results[r.ours], results[r.peer]
	switch {
	case len(ours) > 0 && r.peer == (series{}):
		return outcome{row: r, got: summarize(ours)}
	case len(ours) > 0 && len(peer) > 0:
		return outcome{row: r, got: summarize(ours), against: summarize(peer), ratio: medianRatio(ours, peer)}
	}
	return outcome{row: r, skipped: true}
}

// figure prints three significant digits, with k or M for large values.
func figure(value float64) string {
	rounded, _ := strconv.ParseFloat(strconv.FormatFloat(value, 'e', 2, 64), 64)
	suffix := ""
	switch {
	case math.Abs(rounded) >= 1e6:
		rounded, suffix = rounded/1e6, "M"
	case math.Abs(rounded) >= 1e4:
		rounded, suffix = rounded/1e3, "k"
	}
	return strconv.FormatFloat(rounded, 'f', -1, 32) + suffix
}

func (s summary) text(unit string, brief bool) string {
	if brief || s == (summary{}) {
		return figure(s.median) + " " + unit
	}
	return fmt.Sprintf("%s %s (%s–%s)", figure(s.median), unit, figure(s.least), figure(s.most))
}

func (s section) table(results samples) string {
	var text strings.Builder
	fmt.Fprintf(&text, "| %s | %s | %s | Ratio |\n|---|---|---|---|\n", s.heads[0], s.heads[1], s.heads[2])
	for _, r := range s.rows {
		switch o := r.measure(results); {
		case o.skipped:
			fmt.Fprintf(&text, "| %s | | %s: skipped | |\n", r.work, r.peerName)
		case o.ratio == 0:
			fmt.Fprintf(&text, "| %s | %s | | |\n", r.work, o.got.text(r.unit, s.brief))
		default:
			peer := strings.TrimPrefix(r.peerName+": "+o.against.text(r.unit, s.brief), ": ")
			fmt.Fprintf(&text, "| %s | %s | %s | %sx |\n", r.work, o.got.text(r.unit, s.brief), peer, figure(o.ratio))
		}
	}
	return text.String()
}

// replaceBlock replaces what stands between a name's two markers.
func replaceBlock(page, name, content string) (string, error) {
	begin, end := "<!-- bench: "+name+" -->\n", "<!-- end: "+name+" -->"
	before, rest, hasBegin := strings.Cut(page, begin)
	_, after, hasEnd := strings.Cut(rest, end)
	if !hasBegin || !hasEnd {
		return "", fmt.Errorf("the page lacks %q or %q", begin, end)
	}
	return before + begin + content + end + after, nil
}

func (s section) file(docs string) string {
	return filepath.Join(docs, cmp.Or(s.page, "performance.md"))
}

// write replaces the section's table in its page, and its chart.
func (s section) write(docs string, results samples) error {
	content := s.table(results)
	if s.chart != "" {
		image := "performance-" + s.name + ".svg"
		if err := os.WriteFile(filepath.Join(docs, image), []byte(s.svg(results)), 0o600); err != nil {
			return err
		}
		content += fmt.Sprintf("\n![%s](%s)\n", s.chart, image)
	}
	old, err := os.ReadFile(s.file(docs))
	if err != nil {
		return err
	}
	page, err := replaceBlock(string(old), s.name, content)
	if err != nil {
		return fmt.Errorf("%s: %w", s.file(docs), err)
	}
	return os.WriteFile(s.file(docs), []byte(page), 0o600)
}
