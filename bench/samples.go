package main

import (
	"cmp"
	"io"
	"regexp"
	"slices"

	"golang.org/x/perf/benchfmt"
)

// series names one quantity that a suite measures in every round.
type series struct{ suite, benchmark, unit string }

// samples holds each series' values, one for each round.
type samples map[series][]float64

// nameSuffix is what package testing adds to a name: a number for a repeat,
// and GOMAXPROCS.
var nameSuffix = regexp.MustCompile(`#\d+|-\d+$`)

// read adds the results in the output of `go test -bench`.
func (s samples) read(suite string, output io.Reader) error {
	reader := benchfmt.NewReader(output, suite)
	for reader.Scan() {
		result, ok := reader.Result().(*benchfmt.Result)
		if !ok {
			continue
		}
		name := nameSuffix.ReplaceAllString(result.Name.String(), "")
		for _, value := range result.Values {
			key := series{suite, name, cmp.Or(value.OrigUnit, value.Unit)}
			if value.OrigUnit != "" {
				value.Value = value.OrigValue
			}
			s[key] = append(s[key], value.Value)
		}
	}
	return reader.Err()
}

// summary is a series' median, and the range of its rounds.
type summary struct{ median, least, most float64 }

func summarize(rounds []float64) summary {
	values := slices.Sorted(slices.Values(rounds))
	n := len(values)
	return summary{median: (values[(n-1)/2] + values[n/2]) / 2, least: values[0], most: values[n-1]}
}

// medianRatio compares each round with the peer's of the same moment, since a
// shared machine's speed drifts more between rounds than within one.
func medianRatio(ours, peer []float64) float64 {
	ratios := make([]float64, min(len(ours), len(peer)))
	for i := range ratios {
		ratios[i] = ours[i] / peer[i]
	}
	return summarize(ratios).median
}
