package ringtool

import (
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/goverbs/goverbs/ringbuf"
	"github.com/goverbs/goverbs/ringbuf/capture"
	"github.com/goverbs/goverbs/ringbuf/dada"
)

// A metric is one number of a snapshot of type T.
type metric[T any] struct {
	name, help string
	value      func(T) int64
}

// A collector takes one snapshot for each scrape. A name that ends in _total is
// a counter's.
type collector[T any] struct {
	snapshot func() (T, error)
	metrics  []metric[T]
	descs    []*prometheus.Desc
}

func newCollector[T any](prefix string, ring *ringbuf.Ring, snapshot func() (T, error), metrics []metric[T]) prometheus.Collector {
	c := &collector[T]{snapshot: snapshot, metrics: metrics}
	for _, m := range metrics {
		c.descs = append(c.descs, prometheus.NewDesc(prefix+m.name, m.help, nil, prometheus.Labels{"key": ring.Key().String()}))
	}
	return c
}

func (c *collector[T]) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range c.descs {
		out <- desc
	}
}

func (c *collector[T]) Collect(out chan<- prometheus.Metric) {
	snapshot, err := c.snapshot()
	if err != nil {
		out <- prometheus.NewInvalidMetric(c.descs[0], err)
		return
	}
	for i, m := range c.metrics {
		kind := prometheus.GaugeValue
		if strings.HasSuffix(m.name, "_total") {
			kind = prometheus.CounterValue
		}
		out <- prometheus.MustNewConstMetric(c.descs[i], kind, float64(m.value(snapshot)))
	}
}

// RingMetrics shows a ring's size and fill.
func RingMetrics(ring *ringbuf.Ring) prometheus.Collector {
	type status = ringbuf.Status
	return newCollector("goverbs_ring_", ring, ring.Status, []metric[status]{
		{"blocks", "Blocks in the ring.", func(s status) int64 { return int64(s.Blocks) }},
		{"used_blocks", "Blocks that the slowest reader has yet to release.", func(s status) int64 { return int64(s.UsedBlocks) }},
		{"block_size_bytes", "Bytes in a block.", func(s status) int64 { return int64(s.BlockSize) }},
	})
}

// CaptureMetrics shows a receiver's counters.
func CaptureMetrics(ring *ringbuf.Ring, receiver *capture.Receiver) prometheus.Collector {
	type stats = capture.Stats
	return newCollector("goverbs_capture_", ring, func() (stats, error) { return receiver.Stats(), nil }, []metric[stats]{
		{"observations_total", "Observations ended.", func(s stats) int64 { return s.Observations }},
		{"interrupted_total", "Streams that their sender did not end.", func(s stats) int64 { return s.Interrupted }},
		{"bytes_total", "Bytes published, filler included.", func(s stats) int64 { return s.Bytes }},
		{"packets_total", "Packets put in the ring.", func(s stats) int64 { return s.Packets }},
		{"moved_total", "Packets that a device put elsewhere first.", func(s stats) int64 { return s.Moved }},
		{"missing_total", "Places with filler.", func(s stats) int64 { return s.Missing }},
		{"lost_total", "Packets that the sender counted, and that have no place.", func(s stats) int64 { return s.Lost }},
		{"dropped_total", "Packets discarded because the ring was full.", func(s stats) int64 { return s.Dropped }},
		{"late_total", "Packets whose block was already published.", func(s stats) int64 { return s.Late }},
		{"duplicates_total", "Packets that came again.", func(s stats) int64 { return s.Duplicates }},
		{"wrong_length_total", "Packets of the wrong length.", func(s stats) int64 { return s.WrongLength }},
		{"stray_total", "Packets that don't belong to the stream.", func(s stats) int64 { return s.Stray }},
		{"kernel_drops_total", "Datagrams for which a socket had no room.", func(s stats) int64 { return s.KernelDrops }},
		{"device_drops_total", "Packets, of any program, for which the port had no buffer.", func(s stats) int64 { return s.DeviceDrops }},
	})
}

// DiskMetrics shows a disk writer's counters.
func DiskMetrics(ring *ringbuf.Ring, writer *dada.DiskWriter) prometheus.Collector {
	type stats = dada.DiskStats
	return newCollector("goverbs_todisk_", ring, func() (stats, error) { return writer.Stats(), nil }, []metric[stats]{
		{"observations_total", "Observations written to their end.", func(s stats) int64 { return s.Observations }},
		{"files_total", "Files finished.", func(s stats) int64 { return s.Files }},
		{"bytes_total", "Bytes of data written.", func(s stats) int64 { return s.Bytes }},
		{"gap_bytes_total", "Bytes of data written that are filler.", func(s stats) int64 { return s.GapBytes }},
	})
}
