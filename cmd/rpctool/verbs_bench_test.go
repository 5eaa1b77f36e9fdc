package main

import (
	"os/exec"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/peertools"
	"github.com/goverbs/goverbs/testenv"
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

// BenchmarkRPCBesideLibfabric is a 64-byte round trip. fi_pingpong can't choose
// its source address, so both it and the calls stay within one device.
func BenchmarkRPCBesideLibfabric(b *testing.B) {
	if _, err := exec.LookPath("fi_pingpong"); err != nil {
		b.Skip("fi_pingpong is not on PATH; Debian has it in libfabric-bin")
	}
	_, device := testenv.Devices()
	for b.Loop() {
		server, url := startServer(b, "serve", "rdma://"+device.IPv4.String()+":0")
		ours := decode[benchReport](b, runTool(b, "bench", url, "--duration", "2s", "--json").Stdout)
		server.Signal(syscall.SIGTERM)
		peertools.Output(b, server)
		b.ReportMetric(ours.MeanUs, "mean-us")
		b.ReportMetric(peertools.LibfabricRoundTrip(b, device, 64, 10000), "peer-mean-us")
	}
	b.ReportMetric(0, "ns/op")
}
