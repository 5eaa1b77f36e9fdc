package rpc_test

import (
	"context"
	"fmt"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/rpc/internal/link/mem"
)

// forms are the echo methods of the suite's server, by the form of their handler.
var forms = [][2]string{{"default", "echo"}, {"borrowed", "borrow"}}

// pipeline keeps depth calls in flight from one goroutine.
func pipeline(b *testing.B, c *rpc.Client, method string, size, depth int) {
	calls := make([]rpc.Call, depth)
	for i := range calls {
		calls[i].Method, calls[i].Request = method, make([]byte, size)
	}
	ctx := context.Background()
	b.ReportAllocs()
	b.ResetTimer()
	for i := range b.N + depth {
		call := &calls[i%depth]
		var err error
		switch {
		case depth == 1:
			err = c.Do(ctx, call)
		case i >= depth:
			err = call.Wait()
		}
		if err != nil || i >= depth && len(call.Reply) != size {
			b.Fatalf("a reply of %d bytes: %v", len(call.Reply), err)
		}
		if depth > 1 && i < b.N {
			c.Go(ctx, call)
		}
	}
	b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "calls/s")
}

// BenchmarkLayer measures what the layer itself costs: client and server
// together, over a link that only copies. With -cpu 1 they share one core.
func BenchmarkLayer(b *testing.B) {
	for _, form := range forms {
		for _, depth := range []int{1, 32, 256} {
			b.Run(fmt.Sprintf("%s/depth=%d", form[0], depth), func(b *testing.B) {
				_, c := overMemory.Pair(b, rpc.Config{})
				pipeline(b, c, form[1], 32, max(1, min(depth, b.N)))
			})
		}
	}
}

// BenchmarkReply measures the processor's time for a large reply, in client and
// server together, over a link whose Writes cost nothing. The client has a Buffer.
func BenchmarkReply(b *testing.B) {
	mem.Weightless.Store(true)
	defer mem.Weightless.Store(false)
	for _, from := range []string{"region", "copied"} {
		for _, size := range []int{64 << 10, 1 << 20} {
			b.Run(fmt.Sprintf("%s/%dKiB", from, size>>10), func(b *testing.B) {
				s, c := overMemory.Pair(b, rpc.Config{})
				page := make([]byte, size)
				clear(page) // so that it has pages of its own
				if from == "region" {
					check.Must(s.Register(page))
				}
				s.Handle("read", func(context.Context, *rpc.Request) ([]byte, error) { return page, nil })
				room := check.Must(c.NewBuffer(size)).Bytes()
				for b.Loop() {
					if reply, err := c.Call(context.Background(), "read", nil, room); err != nil || len(reply) != size {
						b.Fatalf("a reply of %d bytes: %v", len(reply), err)
					}
				}
			})
		}
	}
}
