package rpc_test

import (
	"runtime"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/rpc/internal/suite"
)

func heapInUse() int {
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

func TestTwentyThousandConnections(t *testing.T) {
	checkLeaks(t)
	n := 20_000
	if testing.Short() {
		n = 1000
	}
	s := overMemory.Serve(t, rpc.Config{})
	heap, goroutines := heapInUse(), runtime.NumGoroutine()
	clients := make([]*rpc.Client, n)
	for i := range clients {
		clients[i] = overMemory.Dial(t, s.URL, rpc.Config{})
	}
	for _, c := range clients {
		suite.Echo(t, c, 64)
	}
	each, more := (heapInUse()-heap)/n, runtime.NumGoroutine()-goroutines
	t.Logf("%d connections take %d goroutines, and %d bytes each at both ends together", n, more, each)
	if stats := s.Stats(); stats.Connections != n || stats.Connects != uint64(n) || more > 4*runtime.GOMAXPROCS(0)+20 || each > 16<<10 {
		t.Errorf("that is too much, or connections were lost: %+v", stats)
	}
}

func TestMemoryFallsAfterTheLoad(t *testing.T) {
	for _, tr := range nativeLinks {
		checkLeaks(t)
		cfg := suite.Both(rpc.EndpointConfig{KeepaliveTimeout: rpc.Duration(suite.Patience / 20), DataPoolCapacity: 64})
		s, c := tr.Pair(t, cfg)
		before := heapInUse()
		request := make([]byte, 8000)
		ctx := suite.Context(t)
		var calls []*rpc.Call
		for range 1000 {
			calls = append(calls, suite.Go(ctx, c, "borrow", request))
		}
		for _, call := range calls {
			check.OK(t, call.Wait())
		}
		suite.Echo(t, c, 8<<20)
		check.Eventually(t, "the heap has fallen", func() bool { return heapInUse() < before+2<<20 && rpc.Held(s.Server) == 0 })
	}
}
