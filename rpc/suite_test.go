package rpc_test

import (
	"context"
	"fmt"
	"testing"

	"go.uber.org/goleak"

	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/rpc/internal/suite"
)

func checkLeaks(tb testing.TB) {
	before, broken := goleak.IgnoreCurrent(), rpc.MemRulesBroken.Load()
	tb.Cleanup(func() {
		goleak.VerifyNone(tb, before)
		if rpc.MemRulesBroken.Load() != broken {
			tb.Error("the engine broke a rule of the link")
		}
	})
}

var (
	overMemory = suite.Transport{
		URL: func(testing.TB) string { return "mem://test:0" }, CheckLeaks: checkLeaks, Packets: true, Reads: true,
	}
	overTCP = suite.Transport{
		URL: func(testing.TB) string { return "tcp://127.0.0.1:0" }, CheckLeaks: checkLeaks, Packets: true,
	}
)

func TestMemory(t *testing.T) { suite.Run(t, overMemory) }

func TestTCP(t *testing.T) { suite.Run(t, overTCP) }

// BenchmarkLayer measures what the layer itself costs: client and server
// together, over a link that only copies. With -cpu 1 they share one core.
func BenchmarkLayer(b *testing.B) {
	for _, batch := range []int{1, 32, 256} {
		b.Run(fmt.Sprintf("batch=%d", batch), func(b *testing.B) {
			_, c := overMemory.Pair(b, rpc.Config{})
			calls := make([]rpc.Call, batch)
			for i := range calls {
				calls[i].Method, calls[i].Request = "echo", make([]byte, 32)
			}
			ctx := context.Background()
			b.ReportAllocs()
			b.ResetTimer()
			for left := b.N; left > 0; left -= batch {
				round := calls[:min(left, batch)]
				for i := range round {
					c.Go(ctx, &round[i])
				}
				for i := range round {
					if err := round[i].Wait(); err != nil || len(round[i].Reply) != 32 {
						b.Fatalf("a reply of %d bytes: %v", len(round[i].Reply), err)
					}
				}
			}
			b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "calls/s")
		})
	}
}
