package main

import (
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/peertools"
)

// Each round of these runs the C tool and then ours. Use -benchtime 1x, and
// -count for more rounds.

func BenchmarkPingpong(b *testing.B) {
	for _, test := range []struct {
		name string
		game peertools.Game
	}{{"spin", peertools.Game{Size: 64, Iters: 5000}}, {"events", peertools.Game{Size: 64, Iters: 2000, Events: true}}} {
		b.Run(test.name, func(b *testing.B) {
			for b.Loop() {
				b.ReportMetric(test.game.Theirs(b), "peer-mean-us")
				ours := test.game.Ours(b)
				b.ReportMetric(ours.Mean, "mean-us")
				b.ReportMetric(ours.P50, "p50-us")
				b.ReportMetric(ours.P99, "p99-us")
			}
			b.ReportMetric(0, "ns/op")
		})
	}
}

func BenchmarkBandwidth(b *testing.B) {
	for _, verb := range []string{"write", "read"} {
		b.Run(verb, func(b *testing.B) {
			bulk := peertools.Bulk{Verb: verb, Size: 64 << 10, Iters: 500}
			for b.Loop() {
				b.ReportMetric(bulk.Theirs(b), "peer-MB/s")
				b.ReportMetric(bulk.Ours(b), "MB/s")
			}
			b.ReportMetric(0, "ns/op")
		})
	}
}
