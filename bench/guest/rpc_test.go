//go:build linux

package guest

// Each round of these measures ours and then the peers. Use -benchtime 1x, and
// -count for more rounds. Metrics without a prefix are ours.

import (
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/peertools"
	"github.com/goverbs/goverbs/internal/tool/rpcload"
)

func echo(size, depth int) rpcload.Load {
	return rpcload.Load{Method: "echo", Size: size, Depth: depth, Conns: 1, Duration: time.Second}
}

func reportLatency(b *testing.B, prefix string, r result) {
	b.ReportMetric(r.Mean, prefix+"mean-us")
	b.ReportMetric(r.P50, prefix+"p50-us")
	b.ReportMetric(r.P99, prefix+"p99-us")
	b.ReportMetric(r.P999, prefix+"p999-us")
}

func rounds(b *testing.B, round func()) {
	for b.Loop() {
		round()
	}
	b.ReportMetric(0, "ns/op")
}

// BenchmarkRPCLatency echoes 64 bytes, one call at a time.
func BenchmarkRPCLatency(b *testing.B) {
	rounds(b, func() {
		reportLatency(b, "", overRDMA(b, asyncClient, echo(64, 1)))
		b.ReportMetric(peertools.Game{Size: 64, Iters: 5000}.Theirs(b), "pingpong-mean-us")
		reportLatency(b, "grpc-", overGRPC(b, echo(64, 1)))
	})
}

// BenchmarkRPCDepth32 keeps 32 echoes in flight on one connection: ours from
// one goroutine and, as "blocking", from 32, like gRPC's.
func BenchmarkRPCDepth32(b *testing.B) {
	for _, test := range []struct {
		name string
		size int
	}{{"64B", 64}, {"4KiB", 4 << 10}} {
		b.Run(test.name, func(b *testing.B) {
			report := func(prefix string, r result) {
				b.ReportMetric(r.CallsPerS, prefix+"calls/s")
				reportLatency(b, prefix, r)
			}
			rounds(b, func() {
				report("", overRDMA(b, asyncClient, echo(test.size, 32)))
				report("blocking-", overRDMA(b, blockingClient, echo(test.size, 32)))
				report("grpc-", overGRPC(b, echo(test.size, 32)))
			})
		})
	}
}

// BenchmarkRPCSink sends requests of 1 MiB, four at a time, from ordinary memory.
func BenchmarkRPCSink(b *testing.B) {
	const size = 1 << 20
	load := rpcload.Load{Method: "sink", Size: size, Depth: 4, Conns: 1, Duration: 1500 * time.Millisecond}
	rounds(b, func() {
		b.ReportMetric(overRDMA(b, asyncClient, load).CallsPerS*size/1e6, "MB/s")
		b.ReportMetric(peertools.Bulk{Verb: "read", Size: size, Iters: 64}.Theirs(b), "ib_read_bw-MB/s")
	})
}

// BenchmarkRPCGrowth gives the time for a call, which is the inverse of the
// rate, and the server's memory, before and after one thing grows tenfold.
func BenchmarkRPCGrowth(b *testing.B) {
	for _, test := range []struct {
		name string
		load rpcload.Load
		grow func(*rpcload.Load)
	}{
		{"conns=4to40", rpcload.Load{Method: "echo", Size: 64, Depth: 1, Conns: 4}, func(l *rpcload.Load) { l.Conns *= 10 }},
		{"depth=32to320", echo(64, 32), func(l *rpcload.Load) { l.Depth *= 10 }},
		{"size=1to10MiB", rpcload.Load{Method: "sink", Size: 1 << 20, Depth: 1, Conns: 1}, func(l *rpcload.Load) { l.Size *= 10 }},
	} {
		b.Run(test.name, func(b *testing.B) {
			rounds(b, func() {
				load := test.load
				load.Duration = 700 * time.Millisecond
				for _, prefix := range []string{"", "10x-"} {
					r := overRDMA(b, asyncClient, load)
					b.ReportMetric(1e6/r.CallsPerS, prefix+"us/call")
					b.ReportMetric(r.ServerMiB, prefix+"server-MiB")
					test.grow(&load)
				}
			})
		})
	}
}
