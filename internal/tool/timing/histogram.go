// Package timing gathers the latencies that rpctool and the benchmarks measure.
package timing

import (
	"math"
	"math/bits"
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

// A Range counts the latencies that are below a power of two nanoseconds, and
// at least half of it.
type Range struct {
	Below time.Duration
	Count uint64
}

// Ranges returns one Range for each doubling of latency, from the least to the greatest.
func (h *Histogram) Ranges() []Range {
	var counts [64]uint64
	for bucket, n := range &h.buckets {
		counts[bits.Len64(uint64(middleOf(bucket)))] += n
	}
	var ranges []Range
	var seen uint64
	for power := bits.Len64(uint64(h.least)); seen < h.count; power++ {
		seen += counts[power]
		ranges = append(ranges, Range{Below: 1 << min(power, 62), Count: counts[power]})
	}
	return ranges
}

// Micros returns a duration in microseconds, as JSON results give them.
func Micros(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }
