package main

import (
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// A section is one table of the page, with its chart.
type section struct {
	name string
	rows []row
	// heads name the columns of a row's work, ours and peer.
	heads [3]string
	chart string // its title; none if empty
}

// A row compares two series of one suite, or states one.
type row struct {
	work     string
	ours     series
	peerName string
	peer     series // zero for none
	unit     string // as printed
	// cost is set where less is better.
	cost bool
	// goal bounds ours/peer, or ours if there is no peer. Zero means none.
	goal float64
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

func (o outcome) verdict() string {
	if o.goal == 0 {
		return ""
	}
	value, bound, suffix := o.ratio, "≥", "x"
	if o.peer == (series{}) {
		value, suffix = o.got.median, " "+o.unit
	}
	met := value >= o.goal
	if o.cost {
		met, bound = value <= o.goal, "≤"
	}
	text := fmt.Sprintf("%s %s%s", bound, figure(o.goal), suffix)
	if !met {
		return text + ", **missed**"
	}
	return text + ", met"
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

func (s summary) text(unit string) string {
	if s == (summary{}) {
		return "0 " + unit
	}
	return fmt.Sprintf("%s %s (%s–%s)", figure(s.median), unit, figure(s.least), figure(s.most))
}

func (s section) table(results samples) string {
	var text strings.Builder
	fmt.Fprintf(&text, "| %s | %s | %s | Ratio | Goal |\n|---|---|---|---|---|\n", s.heads[0], s.heads[1], s.heads[2])
	for _, r := range s.rows {
		switch o := r.measure(results); {
		case o.skipped:
			fmt.Fprintf(&text, "| %s | | %s: skipped | | |\n", r.work, r.peerName)
		case o.ratio == 0:
			fmt.Fprintf(&text, "| %s | %s | | | %s |\n", r.work, o.got.text(r.unit), o.verdict())
		default:
			peer := strings.TrimPrefix(r.peerName+": "+o.against.text(r.unit), ": ")
			fmt.Fprintf(&text, "| %s | %s | %s | %sx | %s |\n", r.work, o.got.text(r.unit), peer, figure(o.ratio), o.verdict())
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
		return "", fmt.Errorf("performance.md lacks %q or %q", begin, end)
	}
	return before + begin + content + end + after, nil
}

func writePage(docs string, results samples) error {
	file := filepath.Join(docs, "performance.md")
	old, err := os.ReadFile(file)
	if err != nil {
		return err
	}
	page := string(old)
	for _, s := range sections {
		content := s.table(results)
		if s.chart != "" {
			image := "performance-" + s.name + ".svg"
			if err := os.WriteFile(filepath.Join(docs, image), []byte(s.svg(results)), 0o600); err != nil {
				return err
			}
			content += fmt.Sprintf("\n![%s](%s)\n", s.chart, image)
		}
		if page, err = replaceBlock(page, s.name, content); err != nil {
			return err
		}
	}
	return os.WriteFile(file, []byte(page), 0o600)
}
