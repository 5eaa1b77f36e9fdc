package cli

import (
	"fmt"
	"io"
	"math"
	"strings"
	"time"

	"github.com/goverbs/goverbs/internal/tool/timing"
)

// Latency rounds a duration to three digits for people: "47.1µs".
func Latency(d time.Duration) string {
	unit := time.Duration(1)
	for d/unit >= 1000 {
		unit *= 10
	}
	return d.Round(unit).String()
}

// PrintHistogram draws a bar for each doubling of latency.
func PrintHistogram(w io.Writer, h *timing.Histogram) error {
	const barWidth = 40
	ranges := h.Ranges()
	var tallest, seen uint64
	for _, r := range ranges {
		tallest = max(tallest, r.Count)
	}
	table := NewTable(">LATENCY BELOW", ">COUNT", ">TOTAL", "")
	for _, r := range ranges {
		seen += r.Count
		bar := strings.Repeat("#", int(math.Ceil(barWidth*float64(r.Count)/float64(tallest))))
		share := math.Floor(1e4*float64(seen)/float64(h.Count())) / 100
		table.Row(Latency(r.Below), r.Count, fmt.Sprintf("%.2f%%", share), bar)
	}
	return table.Print(w)
}
