package main

import (
	"encoding/xml"
	"os"
	"strings"
	"testing"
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
		{work: "a & b", ours: ours, peerName: "C", peer: peer, unit: "ns", cost: true, goal: 0.7},
		{work: "rate", ours: ours, peerName: "C", peer: peer, unit: "ns", goal: 0.9},
		{work: "alone", ours: series{"s", "Work/ours", "MB/s"}, unit: "MB/s", goal: 3e6},
		{work: "absent", ours: ours, peerName: "libx", peer: series{"s", "Work/x", "ns/op"}},
	}}
	const want = `| Work | goverbs | Peer | Ratio | Goal |
|---|---|---|---|---|
| a & b | 14 ns (10–30) | C: 20 ns (20–20) | 0.7x | ≤ 0.7x, met |
| rate | 14 ns (10–30) | C: 20 ns (20–20) | 0.7x | ≥ 0.9x, **missed** |
| alone | 7 MB/s (7–7) | | | ≥ 3M MB/s, **missed** |
| absent | | libx: skipped | | |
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

func TestPageHasEverySection(t *testing.T) {
	page, err := os.ReadFile("../docs/performance.md")
	if err != nil {
		t.Fatal(err)
	}
	for _, s := range sections {
		if changed, err := replaceBlock(string(page), s.name, "NEW\n"); err != nil || !strings.Contains(changed, "-->\nNEW\n<!--") {
			t.Errorf("section %s: %v", s.name, err)
		}
	}
}
