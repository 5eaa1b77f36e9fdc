package timing

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

func TestHistogramAgainstSorting(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var halves [2]Histogram
	all := []time.Duration{0, math.MaxInt64}
	for range 9998 {
		all = append(all, time.Duration(math.Exp(random.Float64()*25)))
	}
	for i, d := range all {
		halves[i%2].Record(d)
	}
	var h Histogram
	h.Merge(&halves[1])
	h.Merge(&halves[0])
	slices.Sort(all)
	for _, q := range []float64{0, 0.125, 0.5, 0.75, 0.99, 1} {
		want := all[max(int(math.Ceil(q*1e4))-1, 0)]
		if got := h.Quantile(q); (got - want).Abs() > want/250 {
			t.Errorf("quantile %v is %v, want %v", q, got, want)
		}
	}
	if allocs := testing.AllocsPerRun(10, func() { h.Record(5) }); allocs != 0 {
		t.Errorf("Record allocates %v times", allocs)
	}
	var inRanges uint64
	for _, r := range h.Ranges() {
		inRanges += r.Count
	}
	if inRanges != h.Count() {
		t.Errorf("the ranges hold %d of %d latencies", inRanges, h.Count())
	}
}
