package main

import (
	"encoding/xml"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
)

const output = `goos: linux
BenchmarkWork/ours-2      100   30 ns/op   7 MB/s
BenchmarkWork/peer-2      100   20 ns/op
BenchmarkWork/ours#01-2   100   10 ns/op
BenchmarkWork/peer#01-2   100   20 ns/op
BenchmarkWork/ours-2      100   14 ns/op
BenchmarkWork/peer-2      100   20 ns/op
PASS
`

func TestTableAndChart(t *testing.T) {
	results := samples{}
	if err := results.read("s", strings.NewReader(output)); err != nil {
		t.Fatal(err)
	}
	ours, peer := series{"s", "Work/ours", "ns/op"}, series{"s", "Work/peer", "ns/op"}
	s := section{heads: [3]string{"Work", "goverbs", "Peer"}, chart: "a < b", rows: []row{
		{work: "a & b", ours: ours, peerName: "C", peer: peer, unit: "ns", cost: true},
		{work: "rate", ours: ours, peerName: "C", peer: peer, unit: "ns"},
		{work: "alone", ours: series{"s", "Work/ours", "MB/s"}, unit: "MB/s"},
		{work: "absent", ours: ours, peerName: "libx", peer: series{"s", "Work/x", "ns/op"}},
	}}
	const want = `| Work | goverbs | Peer | Ratio |
|---|---|---|---|
| a & b | 14 ns (10–30) | C: 20 ns (20–20) | 0.7x |
| rate | 14 ns (10–30) | C: 20 ns (20–20) | 0.7x |
| alone | 7 MB/s (7–7) | | |
| absent | | libx: skipped | |
`
	if got := s.table(results); got != want {
		t.Errorf("got\n%s\nwant\n%s", got, want)
	}
	var chart struct {
		Texts []string `xml:"text"`
	}
	if err := xml.Unmarshal([]byte(s.svg(results)), &chart); err != nil {
		t.Fatal(err)
	}
	if got := strings.Join(chart.Texts, ";"); got != "a < b;0.25x;1x;4x;16x;64x;a & b / C;1.43x;rate / C;0.7x" {
		t.Errorf("the chart says %q", got)
	}
}

func TestRatioPairsTheRounds(t *testing.T) {
	if got := medianRatio([]float64{2, 20, 3}, []float64{1, 10, 12}); got != 2 {
		t.Errorf("the ratio is %v, want 2", got)
	}
}

func TestFigure(t *testing.T) {
	for value, want := range map[float64]string{0: "0", 0.03333: "0.0333", 1234: "1230", 99960: "100k", 999999: "1M", 3141592: "3.14M"} {
		if got := figure(value); got != want {
			t.Errorf("%v is printed as %s, want %s", value, got, want)
		}
	}
}

func TestEverySectionIsWrittenToItsPage(t *testing.T) {
	docs := filepath.Join(t.TempDir(), "docs", "reference")
	check.OK(t, os.MkdirAll(docs, 0o700))
	suiteNames := map[string]bool{"": true}
	for _, s := range suites {
		suiteNames[s.name] = true
	}
	for _, s := range sections {
		results := samples{}
		for _, r := range s.rows {
			results[r.ours], results[r.peer] = []float64{777}, []float64{777}
			if !suiteNames[r.ours.suite] || !suiteNames[r.peer.suite] {
				t.Errorf("the row %q names an unknown suite", r.work)
			}
		}
		check.OK(t, os.WriteFile(s.file(docs), check.Must(os.ReadFile(s.file("../docs/reference"))), 0o600))
		check.OK(t, s.write(docs, results))
		if page := string(check.Must(os.ReadFile(s.file(docs)))); !strings.Contains(page, s.table(results)) {
			t.Errorf("%s lacks the table of section %s", s.file(docs), s.name)
		}
	}
}
