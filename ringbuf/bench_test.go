package ringbuf_test

import (
	"bytes"
	"os/exec"
	"strconv"
	"testing"

	"github.com/goverbs/goverbs/internal/ringtest"
	"github.com/goverbs/goverbs/ringbuf"
)

// BenchmarkHandOff passes untouched blocks from one process to another.
func BenchmarkHandOff(b *testing.B) {
	cfg := ringbuf.Config{BlockSize: 4096, Blocks: 8}
	b.Run("goverbs", func(b *testing.B) {
		ctx, ring := b.Context(), ringtest.New(b, cfg)
		w, reader := lockWriter(b, ring), child(b, "read", ring)
		eventually(b, "the reader is attached", func() bool { return status(b, ring).Readers[0].Attached })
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
		ringtest.Check(b, w.End(ctx, 0))
		ringtest.Check(b, reader.Wait())
	})
	b.Run("libpsrdada", func(b *testing.B) {
		program, ring := ringtest.BuildWithLibrary(b, "testdata/handoff.c"), ringtest.New(b, cfg)
		b.ResetTimer()
		out, err := exec.CommandContext(b.Context(), program, ring.Key().String(), strconv.Itoa(b.N)).Output()
		ringtest.Check(b, err)
		ns, err := strconv.ParseFloat(string(bytes.TrimSpace(out)), 64)
		ringtest.Check(b, err)
		b.ReportMetric(ns/float64(b.N), "ns/op")
		b.ReportMetric(float64(b.N)/ns*1e9, "blocks/s")
	})
}
