package cli

import (
	"fmt"
	"io"
	"math"
	"math/bits"
	"strings"
	"time"
)

// A Histogram counts latencies in fixed memory, to within 0.4%. The zero value
// is empty. It is not safe for concurrent use: give each goroutine its own, and
// Merge them.
type Histogram struct {
	buckets         [(64 - precision) << precision]uint64
	count           uint64
	sum             float64
	least, greatest time.Duration
}

// Each doubling of latency is split into 1<<precision buckets.
const precision = 7

func bucketOf(d time.Duration) int {
	shift := max(bits.Len64(uint64(d))-precision-1, 0)
	return shift<<precision + int(d>>shift)
}

// middleOf returns the latency that stands for a bucket.
func middleOf(bucket int) time.Duration {
	shift := max(bucket>>precision-1, 0)
	return time.Duration(bucket-shift<<precision)<<shift + 1<<shift/2
}

// Record counts one latency. It does not allocate.
func (h *Histogram) Record(d time.Duration) {
	d = max(d, 0)
	h.buckets[bucketOf(d)]++
	h.include(1, float64(d), d, d)
}

// Merge adds the counts of other.
func (h *Histogram) Merge(other *Histogram) {
	if other.count == 0 {
		return
	}
	for i, n := range &other.buckets {
		h.buckets[i] += n
	}
	h.include(other.count, other.sum, other.least, other.greatest)
}

func (h *Histogram) include(count uint64, sum float64, least, greatest time.Duration) {
	if h.count == 0 || least < h.least {
		h.least = least
	}
	h.greatest = max(h.greatest, greatest)
	h.count += count
	h.sum += sum
}

// Count returns how many latencies were recorded.
func (h *Histogram) Count() uint64 { return h.count }

// Mean returns the exact mean, or 0 if the histogram is empty.
func (h *Histogram) Mean() time.Duration { return time.Duration(h.sum / float64(max(h.count, 1))) }

// Quantile returns the latency that the share q of those recorded don't exceed.
// Quantile(0) and Quantile(1) are the exact least and greatest.
func (h *Histogram) Quantile(q float64) time.Duration {
	rank := uint64(math.Ceil(max(q, 0) * float64(h.count)))
	if rank >= h.count {
		return h.greatest
	}
	if rank <= 1 {
		return h.least
	}
	bucket := 0
	for seen := h.buckets[0]; seen < rank; seen += h.buckets[bucket] {
		bucket++
	}
	return min(max(middleOf(bucket), h.least), h.greatest)
}

// Print draws a bar for each doubling of latency, from the least to the greatest.
func (h *Histogram) Print(w io.Writer) error {
	if h.count == 0 {
		return nil
	}
	// Rows end at powers of two nanoseconds, where buckets do.
	var rows [64]uint64
	var tallest uint64
	for bucket, n := range &h.buckets {
		row := bits.Len64(uint64(middleOf(bucket)))
		rows[row] += n
		tallest = max(tallest, rows[row])
	}
	const barWidth = 40
	table := NewTable(">LATENCY BELOW", ">COUNT", ">TOTAL", "")
	var seen uint64
	for row := bits.Len64(uint64(h.least)); seen < h.count; row++ {
		seen += rows[row]
		bar := strings.Repeat("#", int(math.Ceil(barWidth*float64(rows[row])/float64(tallest))))
		share := math.Floor(1e4*float64(seen)/float64(h.count)) / 100
		table.Row(Latency(1<<min(row, 62)), rows[row], fmt.Sprintf("%.2f%%", share), bar)
	}
	return table.Print(w)
}

// Latency rounds a duration to three digits for people: "47.1µs".
func Latency(d time.Duration) string {
	unit := time.Duration(1)
	for d/unit >= 1000 {
		unit *= 10
	}
	return d.Round(unit).String()
}

// Micros returns a duration in microseconds, as JSON results give them.
func Micros(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }
