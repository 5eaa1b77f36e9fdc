package ringbuf_test

import (
	"bytes"
	"errors"
	"os"
	"os/exec"
	"strconv"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/testkit/ringtest"
	"github.com/goverbs/goverbs/ringbuf"
)

// BenchmarkRingGrowth makes a ring, fills and empties it once, and destroys it:
// at 32 blocks, and at ten times the blocks or the block size.
func BenchmarkRingGrowth(b *testing.B) {
	base := ringbuf.Config{BlockSize: ringtest.BlockSize, Blocks: 32}
	for _, c := range []struct {
		name    string
		tenfold ringbuf.Config
	}{
		{"blocks=32to320", ringbuf.Config{BlockSize: base.BlockSize, Blocks: 10 * base.Blocks}},
		{"size=413to4132kB", ringbuf.Config{BlockSize: 10 * base.BlockSize, Blocks: base.Blocks}},
	} {
		b.Run(c.name, func(b *testing.B) {
			sums := map[string]float64{}
			for b.Loop() {
				for prefix, cfg := range map[string]ringbuf.Config{"": base, "10x-": c.tenfold} {
					elapsed, resident := lifeOfRing(b, cfg)
					sums[prefix+"ms"] += elapsed.Seconds() * 1e3
					sums[prefix+"MiB"] += float64(resident) / (1 << 20)
				}
			}
			b.ReportMetric(0, "ns/op")
			for unit, sum := range sums {
				b.ReportMetric(sum/float64(b.N), unit)
			}
		})
	}
}

// lifeOfRing returns the time taken, and by how much the process grew.
func lifeOfRing(b *testing.B, cfg ringbuf.Config) (time.Duration, int) {
	ctx := b.Context()
	key := ringtest.Key(b)
	before := resident(b)
	start := time.Now()
	ring, err := ringbuf.Create(key, cfg)
	check.OK(b, err)
	w, r := lockWriter(b, ring), lockReader(b, ring)
	for range cfg.Blocks {
		block, err := w.Next(ctx)
		clear(block.Data)
		check.OK(b, errors.Join(err, w.Commit()))
	}
	for range cfg.Blocks {
		_, err := r.Next(ctx)
		check.OK(b, errors.Join(err, r.Release()))
	}
	grown := resident(b) - before
	check.OK(b, errors.Join(w.Close(), r.Close(), ring.Close(), ringbuf.Destroy(key)))
	return time.Since(start), grown
}

func resident(b *testing.B) int {
	statm, err := os.ReadFile("/proc/self/statm")
	check.OK(b, err)
	pages, err := strconv.Atoi(string(bytes.Fields(statm)[1]))
	check.OK(b, err)
	return pages * os.Getpagesize()
}

// BenchmarkHandOff passes untouched blocks from one process to another.
func BenchmarkHandOff(b *testing.B) {
	cfg := ringbuf.Config{BlockSize: 4096, Blocks: 8}
	b.Run("goverbs", func(b *testing.B) {
		ctx, ring := b.Context(), ringtest.New(b, cfg)
		w, reader := lockWriter(b, ring), child(b, "read", ring)
		check.Eventually(b, "the reader is attached", func() bool { return status(b, ring).Readers[0].Attached })
		b.ReportAllocs()
		for b.Loop() {
			if _, err := w.Next(ctx); err != nil {
				b.Fatal(err)
			}
			if err := w.Commit(); err != nil {
				b.Fatal(err)
			}
		}
		b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "blocks/s")
		check.OK(b, w.End(ctx, 0))
		check.OK(b, reader.Wait())
	})
	b.Run("libpsrdada", func(b *testing.B) {
		program, ring := ringtest.BuildWithLibrary(b, "testdata/handoff.c"), ringtest.New(b, cfg)
		b.ResetTimer()
		out, err := exec.CommandContext(b.Context(), program, ring.Key().String(), strconv.Itoa(b.N)).Output()
		check.OK(b, err)
		ns, err := strconv.ParseFloat(string(bytes.TrimSpace(out)), 64)
		check.OK(b, err)
		b.ReportMetric(ns/float64(b.N), "ns/op")
		b.ReportMetric(float64(b.N)/ns*1e9, "blocks/s")
	})
}
